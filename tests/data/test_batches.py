import numpy as np
import pytest

from fastseq import TokenBatches

LENGTHS = np.random.default_rng(0).integers(1, 30, 500).tolist()
SOURCES, TARGETS = [[i] * n for i, n in enumerate(LENGTHS)], [[0, *[i] * (n + i % 2)] for i, n in enumerate(LENGTHS)]


def members(epoch):
    return [batch.inputs[0][:, 0].tolist() for batch in epoch]


def test_an_epoch_holds_each_pair_once_within_the_limit_and_with_little_padding():
    batches, seen, cells = TokenBatches(SOURCES, TARGETS, 200), [], 0
    assert len(batches) == len(batches(3))
    for (xs, ts), tokens in batches(3):
        assert max(xs.size, ts[:, 1:].size) <= 200 and tokens == (ts[:, 1:] >= 0).sum()
        seen += [(x[x >= 0].tolist(), t[t >= 0].tolist()) for x, t in zip(xs, ts, strict=True)]
        cells += xs.size
    assert sorted(seen) == list(zip(SOURCES, TARGETS, strict=True)) and cells < 1.1 * sum(LENGTHS)


def test_the_order_depends_on_the_epoch_and_the_seed_alone():
    first, again, other = (TokenBatches(SOURCES, TARGETS, 200, seed=seed) for seed in (0, 0, 1))
    assert members(first(0)) != members(first(1)) == members(again(1)) != members(other(1))


def test_a_pair_over_the_limit_stands_alone():
    assert sorted(members(TokenBatches([[1] * 9, [2], [3] * 9], [[0, 1]] * 3, 4)())) == [[1], [2], [3]]


@pytest.mark.parametrize(
    ("sources", "targets", "message"),
    [([[1]], [], "1 sources but 0 targets"), ([[1]], [[0]], r"targets\[0\] needs"), (["ab"], [[0, 1]], "lists of ids")],
)
def test_bad_input_is_named(sources, targets, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TokenBatches(sources, targets, 10)
