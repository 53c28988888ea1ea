import numpy as np
import pytest

import fastseq
from fastseq import sample
from fastseq.generation.sampler import Sampler
from tests.helpers import assert_same_bits, lively

SIZES = {"d_model": 16, "n_heads": 2, "n_layers": 2, "d_ff": 24}
MODELS = {
    "gpt": lambda: fastseq.GPT(30, **SIZES, max_len=8),
    "xl": lambda: fastseq.TransformerXL(30, **SIZES, mem_len=5),
    "rnn": lambda: fastseq.SimpleRnnlm(30, 8, 8),
    "lstm": lambda: fastseq.Rnnlm(30, 8, 8),
    "better": lambda: fastseq.BetterRnnlm(30, 8, 8),
}
PROMPTS = [[3, 1, 4], list(range(19)), [7], [2, 7, 1, 8, 2, 8, 1, 8]]


@pytest.fixture(params=MODELS)
def model(request):
    return lively(MODELS[request.param](), 0.5)


def uncached_scores(model, text):
    model.reset_state()
    if not isinstance(model, fastseq.GPT):
        return [model.predict([[word]]) for word in text][-1][0, 0]
    while len(text) > 8:
        text = text[4:]
    return model.predict([text])[0, -1]


def test_a_batch_of_prompts_equals_each_alone_uncached_also_past_the_context(model, either_backend):
    for prompt, found in zip(
        PROMPTS, sample(model, PROMPTS, 14, temperature=0, repetition_penalty=3, truncate=True), strict=True
    ):
        prompt = prompt[-(getattr(model, "max_len", None) or 0) :]
        text = list(prompt)
        for _ in range(14):
            scores = uncached_scores(model, text)
            text.append(np.argmax([s if i not in text else s / 3 if s > 0 else s * 3 for i, s in enumerate(scores)]))
        assert prompt + found == text


def test_a_seed_repeats_and_each_prompt_has_its_own_stream(model, compiled):
    first, second = sample(model, [[1], [1]], 30, seed=5, temperature=3)
    assert first != second and sample(model, [[1]], 30, seed=5, temperature=3) == [first]
    assert sample(model, [[1]], 30, temperature=3) != sample(model, [[1]], 30, temperature=3)


def test_a_prompt_leaves_the_batch_at_its_end_id(model, compiled):
    whole = sample(model, PROMPTS, 20, seed=1, skip_ids=range(10, 30), truncate=True)
    end = whole[0][2]
    assert max(map(max, whole)) < 10
    cut = [ids[: ids.index(end) + 1] if end in ids else ids for ids in whole]
    assert sample(model, PROMPTS, 20, seed=1, skip_ids=range(10, 30), end_id=end, truncate=True) == cut
    assert sample(model, PROMPTS, 0, truncate=True) == [[]] * 4 and sample(model, [], 5) == []


def test_the_searches_serve_language_models_too(model, compiled):
    prefixes = [[3, 1, 4], [1, 5, 9]]
    greedy = fastseq.greedy_search(model, prefixes, 2, 0, 9)
    assert greedy == sample(model, [[*ids, 2] for ids in prefixes], 9, temperature=0, end_id=0)
    for prefix, (best,) in zip(prefixes, fastseq.beam_search(model, prefixes, 2, 0, 9, length_penalty=0), strict=True):
        rows = [uncached_scores(model, [*prefix, 2, *best.ids[:t]]) for t in range(len(best.ids))]
        logs = [np.log(fastseq.softmax(row)[i]) for row, i in zip(rows, best.ids, strict=True)]
        assert best.score == pytest.approx(sum(logs), abs=1e-3)


def test_sampling_leaves_a_models_state_alone():
    model = MODELS["lstm"]()
    model.predict([[1, 2], [3, 4]])
    before = model.get_state()
    sample(model, [[5]], 4)
    assert_same_bits(model.get_state(), before)


@pytest.mark.parametrize(
    ("rule", "weights"),
    [
        ({}, [1, 8, 4, 0, 3]),
        ({"temperature": 0.5}, [1, 64, 16, 0, 9]),
        ({"temperature": 1e-310}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 8, 4, 0, 0]),
        ({"top_k": 99}, [1, 8, 4, 0, 3]),
        ({"top_p": 0.8}, [0, 8, 4, 0, 3]),
        ({"top_p": 1e-9}, [0, 1, 0, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0, 0]),
        ({"repetition_penalty": 3}, [1, 2, 4 ** (1 / 3), 0, 3 ** (1 / 3)]),
        ({"min_p": 0.4}, [0, 8, 4, 0, 0]),
        ({"min_p": 0.3, "top_p": 0.99}, [0, 8, 4, 0, 3]),
        ({"presence_penalty": np.log(2)}, [1, 4, 4, 0, 3]),  # 2 and 4 are only in the prompt
        ({"frequency_penalty": np.log(2)}, [1, 2, 4, 0, 3]),
        ({"no_repeat_ngram_size": 1}, [1, 0, 0, 0, 0]),
        ({"no_repeat_ngram_size": 2}, [1, 0, 4, 0, 3]),
        ({"no_repeat_ngram_size": 3}, [1, 8, 4, 0, 3]),
        ({"logit_bias": {0: np.log(5)}}, [5, 8, 4, 0, 3]),
        ({"logits_processors": [lambda ids, logits: np.roll(logits, ids[0])]}, [0, 3, 1, 8, 4]),
    ],
)
def test_draws_follow_the_rule(rule, weights):
    scores, random = np.array([0, np.log(8), np.log(4), -np.inf, np.log(3)], np.float32), np.random.default_rng(0)
    sampler = Sampler(5, **rule)
    chosen = [sampler.choose(sampler.adjusted(scores.copy(), [2, 4, 2, 1, 1], 3), random.random) for _ in range(3000)]
    counts = np.bincount(chosen, minlength=5)
    assert counts / 3000 == pytest.approx(np.divide(weights, sum(weights)), abs=0.03)
    assert ((counts > 0) == np.greater(weights, 0)).all()


def test_sampling_from_a_large_vocabulary_inverts_the_distribution_function():
    logits = np.random.randn(1000).astype(np.float32)
    logits[[0, *range(200, 600), 999]] = -np.inf
    sums = np.exp(logits.astype(np.float64)).cumsum()
    for number in 0, 1e-9, 0.2, 0.5, 0.9, 1 - 2**-53:
        assert Sampler(1000).choose(logits, lambda x=number: x) == sums.searchsorted((1 - number) * sums[-1])


@pytest.mark.parametrize(
    "options",
    [{"temperature": -1}, {"top_k": 0}, {"top_p": 0}, {"top_p": 1.5}, {"repetition_penalty": 0}, {"seed": -1},
     {"end_id": 30}, {"skip_ids": [30]}, {"max_tokens": -1}, {"prompts": [[]]}, {"prompts": [[30]]}, {"prompts": [1]},
     {"min_p": 2}, {"logit_bias": {30: 1}}, {"no_repeat_ngram_size": -1}, {"presence_penalty": np.nan}],
)  # fmt: skip
def test_bad_options_are_named_before_the_first_draw(options):
    with pytest.raises((ValueError, IndexError), match=next(iter(options))):
        fastseq.sample_stream(MODELS["gpt"](), **{"prompts": [[1]], "max_tokens": 3} | options)


def test_scores_that_are_not_finite_stop_it():
    model = MODELS["gpt"]()
    model.params[-1][0] = np.nan
    with pytest.raises(FloatingPointError):
        sample(model, [[1]], 3)
