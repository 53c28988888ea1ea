import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastseq import CBOW, NegativeSamplingLoss, SkipGram, UnigramSampler
from fastseq.book.layers.sampler import alias_table
from tests.helpers import assert_close, f32, normal


@given(st.lists(st.floats(1e-12, 1e6), min_size=1, max_size=50))
def test_the_alias_table_holds_the_distribution(weights):
    p = np.array(weights) / sum(weights)
    shares, aliases = alias_table(p)
    assert_close((shares + np.bincount(aliases, 1 - shares, len(p))) / len(p), p, 1e-12)


@pytest.mark.parametrize("counts", [[5, 4, 3, 2, 1], [3000, 1, 2, 3, 4], [1, 500, 20, 3, 1]], ids=str)
def test_draws_are_without_replacement_and_never_the_target(counts):
    """Every ordered sample comes up at its exact rate, also where one word crowds out the quick draws."""
    sampler, draws = UnigramSampler(np.repeat(range(5), counts), 1, 3), 40000
    seen = Counter(map(tuple, sampler.get_negative_sample(np.zeros(draws, int)).tolist()))
    for sample in itertools.permutations(range(1, 5), 3):
        weights = np.array(counts)[list(sample)]
        rate = np.prod(weights / (sum(counts[1:]) - weights.cumsum() + weights))
        assert abs(seen.pop(sample, 0) - draws * rate) < 4.5 * (draws * rate) ** 0.5 + 2
    assert not seen


def test_a_corpus_with_gaps_draws_its_high_ids():
    sampler = UnigramSampler([0, 1, 50, 99], 0.75, 2)
    sample = sampler.get_negative_sample(np.zeros(100, int))
    assert sample.dtype == np.int32 and set(sample.ravel()) == {1, 50, 99} and sampler.vocab_size == 100


def test_draws_follow_the_global_seed():
    sampler, samples = UnigramSampler(np.arange(100), 0.75, 5), []
    for seed in 1, 1, 2:
        np.random.seed(seed)
        samples.append(sampler.get_negative_sample([1, 2, 3]).tolist())
    assert samples[0] == samples[1] != samples[2]


def test_a_seed_gives_the_draws_that_it_gave_in_released_versions(either_backend):
    np.random.seed(0)
    sampler = UnigramSampler(np.r_[:12, [0] * 30, [1] * 9], 1, 4)
    assert sampler.get_negative_sample([0, 1, 5]).tolist() == [[7, 5, 1, 10], [0, 11, 7, 10], [0, 1, 7, 6]]


def test_hundreds_of_draws_are_all_different(either_backend):
    targets = np.arange(20)
    sample = UnigramSampler(np.arange(3000), 1, 700).get_negative_sample(targets)
    assert sample.min() >= 0 and all(len({target, *row}) == 701 for target, row in zip(targets, sample, strict=True))


def test_word_p_is_changed_by_assignment_only():
    sampler = UnigramSampler(np.arange(6), 0.75, 1)
    with pytest.raises(ValueError, match="read-only"):
        sampler.word_p[0] = 0
    sampler.word_p = [0, 0, 0, 0, 1, 1]
    assert sampler.get_negative_sample([4, 5]).tolist() == [[5], [4]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: UnigramSampler([], 0.75, 5), "corpus is empty"),
        (lambda: UnigramSampler([-1], 0.75, 5), "corpus holds id -1"),
        (lambda: UnigramSampler([10**12], 0.75, 5), "corpus holds id 1000000000000"),
        (lambda: UnigramSampler([0, 1, 2], 0.75, 3).get_negative_sample([1]), "only 2 words besides the target"),
        (lambda: NegativeSamplingLoss(normal(3, 2), [0, 3]), "corpus holds id 3, but the embedding has 3 rows"),
        (lambda: CBOW(9, 2, 2, range(9)).forward([[1, 2]], [1]), r"contexts has shape \(1, 2\), but \(N, 4\)"),
        (lambda: SkipGram(9, 2, 1, range(9)).forward([[1, 9]], [1]), "contexts holds id 9"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, IndexError), match=message):
        call()


def test_a_large_loss_is_not_capped(either_backend):
    layer = NegativeSamplingLoss(f32([[-200], [30]]), [0, 1], sample_size=1)
    assert layer.forward([[1]], [0]) == pytest.approx(230)
    assert_close(layer.backward(), [[230]])


@pytest.mark.parametrize("kind", [CBOW, SkipGram])
def test_each_table_is_listed_once(kind):
    model = kind(9, 4, 2, np.arange(9))
    assert [x.shape for x in model.params + model.grads] == [(9, 4)] * 4 and model.params[0] is model.word_vecs
