"""Requests that join and leave, shared prefixes, chunked prefill and speculation."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastseq
from fastseq import Engine, sample
from fastseq.generation import engine as engines
from tests.helpers import assert_close, lively
from tests.models.catalog import FAMILIES, SIZES, V

MODELS = {name: FAMILIES[name].model for name in ("llama", "qwen3", "gemma3", "llama_style", "alibi")}
MODELS["gpt"] = lambda: lively(fastseq.GPT(V, max_len=40, **SIZES))
MODELS["xl"] = lambda: lively(fastseq.TransformerXL(V, mem_len=0, **SIZES))
MODELS["lstm"] = lambda: lively(fastseq.Rnnlm(V, 8, 8))


def llama(**settings):
    return lively(fastseq.Llama(V, max_len=4096, **SIZES | settings))


def finish(engine):
    for _ in engine.run():
        pass


def assert_follows_the_model(model, request):
    """Each log-probability is the one that an uncached pass over the whole text gives."""
    model.reset_state()
    log_probs = np.log(fastseq.softmax(model.predict([request.tokens])[0]))[request.prompt_length - 1 : -1]
    assert [logprob.id for logprob in request.logprobs] == request.ids
    expected = log_probs[np.arange(len(request.ids)), request.ids]
    assert_close(np.array([logprob.logprob for logprob in request.logprobs]), expected, 1e-3)


ACTIONS = st.lists(
    st.tuples(
        st.sampled_from(["add", "add", "continue", "cancel", "step"]),
        st.lists(st.integers(0, 2), min_size=1, max_size=12),
        st.integers(0, 8),
    ),
    max_size=14,
)


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=15)
@given(actions=ACTIONS, speculate=st.booleans(), cache_mb=st.sampled_from([0, 0.004, 1]))
def test_requests_get_their_own_text_whatever_else_runs(name, actions, speculate, cache_mb):
    model, requests = MODELS[name](), []
    engine = Engine(model, max_batch=3, cache_mb=cache_mb, speculate=speculate)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engines, "SHARED_PROMPT_CHUNK", 5)
        for action, ids, number in actions:
            if action == "add" or not requests:
                requests.append(engine.add(ids, number, seed=number, logprobs=0, temperature=number % 2))
            elif action == "continue":
                prompt = requests[number % len(requests)].tokens[:20] + ids
                requests.append(engine.add(prompt, number, seed=number, logprobs=0))
            elif action == "cancel":
                engine.cancel(requests[number % len(requests)])
            else:
                engine.step()
                engine.step()
        finish(engine)
    for request in requests:
        assert request.finish_reason == "cancelled" or len(request.ids) == request.max_tokens
        assert_follows_the_model(model, request)
        options = {"seed": request.sampler.seed, "temperature": request.sampler.temperature}
        assert [request.ids] == sample(model, [request.tokens[: request.prompt_length]], len(request.ids), **options)


def test_prompts_of_any_lengths_are_read_in_one_pass_and_a_common_prefix_once(passes, compiled):
    model, prompts = llama(), [[1] * 30 + [2, 3], [2], [1] * 30 + [4], [1] * 30 + [4]]
    together = sample(model, prompts, 3, temperature=0)
    assert passes == [32 + 1 + 1 + 1, 4, 4]
    assert together == [sample(model, [prompt], 3, temperature=0)[0] for prompt in prompts]


def test_a_finished_request_is_kept_for_a_later_one_within_the_limit(passes, compiled):
    token_mb = 2 * SIZES["n_layers"] * SIZES["d_model"] * 4 / 1e6
    engine = Engine(llama(), cache_mb=250 * token_mb)
    for first in [0, 1, 0, 2, 0, 1] + [3, 4, 5, 6] * 20:
        engine.add([first] * 100, 1)
        finish(engine)
    assert passes[:6] == [100, 100, 1, 100, 1, 100]  # the one that was used longest ago has gone
    assert engine._runner._prefixes.cache.capacity <= 2 * 350


def test_a_long_prompt_does_not_stall_the_others(passes, compiled):
    engine = Engine(model := llama())
    running = engine.add([1], 20)
    engine.step()
    long = engine.add(np.random.randint(2, V, 300), 2, logprobs=0)
    for count in 2, 3, 4:
        engine.step()
        assert len(running.ids) == count
    finish(engine)
    assert max(passes) == engines.SHARED_PROMPT_CHUNK
    assert_follows_the_model(model, long)


@pytest.mark.parametrize("temperature", [0, 0.7])
@pytest.mark.parametrize("guesser", ["ngrams", "same model", "other model"])
def test_speculation_gives_the_same_text_in_fewer_passes(guesser, temperature, monkeypatch, compiled):
    model, prompts, steps = llama(), [[1, 2, 3] * 4, [4]], []
    options = {"temperature": temperature, "seed": 3, "top_k": 2}
    plain = sample(model, prompts, 60, **options)
    draft = {"ngrams": None, "same model": model, "other model": llama(n_layers=1)}[guesser]
    monkeypatch.setattr(Engine, "step", lambda engine, usual=Engine.step: steps.append(1) or usual(engine))
    assert sample(model, prompts, 60, speculate=True, draft=draft, **options) == plain
    assert len(steps) < 60


def test_speculation_stops_at_the_end_of_the_context_and_at_eos(compiled):
    model = MODELS["gpt"]()
    (plain,) = sample(model, [[1, 1, 1, 1]], 90, temperature=0)
    assert sample(model, [[1, 1, 1, 1]], 90, temperature=0, draft=model) == [plain]
    end = next(token for token in plain if token != plain[0]) if len(set(plain)) > 1 else plain[0]
    assert sample(model, [[1, 1, 1, 1]], 90, temperature=0, draft=model, end_id=end) == [plain[: plain.index(end) + 1]]


def test_a_draft_model_must_fit():
    with pytest.raises(ValueError, match=f"has {V + 1} tokens"):
        Engine(llama(), draft=fastseq.Llama(V + 1, **SIZES))
    with pytest.raises(ValueError, match="replayable"):
        Engine(MODELS["lstm"](), draft=llama())


def test_logprobs_are_the_models_own_with_the_likeliest_alternatives(compiled):
    engine = Engine(model := llama())
    request = engine.add([1, 2], 1, logprobs=3, temperature=0, skip_ids=range(1, V))
    finish(engine)
    expected = np.log(fastseq.softmax(model.predict([[1, 2]])[0, -1]))
    ((token, logprob, top),) = request.logprobs
    assert token == 0 and logprob == pytest.approx(expected[0], abs=1e-4)
    assert [i for i, _ in top] == np.argsort(-expected)[:3].tolist()
    assert [value for _, value in top] == pytest.approx(np.sort(expected)[::-1][:3], abs=1e-4)


@pytest.mark.parametrize("name", ["llama", "lstm"])
def test_one_request_that_fails_leaves_the_others_running(name, compiled):
    engine = Engine(model := MODELS[name]())
    good = engine.add([1, 2], 5, logprobs=0)
    bad = engine.add([1, 2], 5, logits_processors=[lambda ids, logits: logits[: 2 if len(ids) > 3 else None]])
    with pytest.raises(ValueError, match="logits processor"):
        finish(engine)
    finish(engine)
    assert (good.finish_reason, len(good.ids), bad.finish_reason, len(bad.ids)) == ("length", 5, "error", 2)
    assert_follows_the_model(model, good)


def test_an_interrupted_pass_leaves_nothing_in_the_cache(monkeypatch, compiled):
    def interrupt(*_):
        raise KeyboardInterrupt

    engine = Engine(model := llama())
    interrupted = engine.add([1, 2, 3, 4], 2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fastseq.Cache, "buffer_for", interrupt)
        engine.step()
    again = engine.add([1, 2, 3, 4], 2, logprobs=0)
    finish(engine)
    assert interrupted.finish_reason == "error"
    assert_follows_the_model(model, again)


def test_an_encoder_decoder_takes_a_source_with_each_request(compiled):
    model, sources = lively(fastseq.Transformer(V, **SIZES)), [[2, 3, 4, 5], [6], [3, 2]]
    engine = Engine(model)
    requests = [engine.add([0], 6, source=source, temperature=0, end_id=1) for source in sources[:2]]
    engine.step()
    requests.append(engine.add([0], 6, source=sources[2], temperature=0, end_id=1))
    finish(engine)
    assert [request.ids for request in requests] == [fastseq.greedy_search(model, [x], 0, 1, 6)[0] for x in sources]
    with pytest.raises(TypeError, match="needs a source"):
        engine.add([0], 6)
    with pytest.raises(ValueError, match="source is for an encoder-decoder"):
        Engine(llama()).add([0], 6, source=[1])


def test_a_replayable_layer_that_keeps_a_state_is_refused():
    class Previous(fastseq.Layer):
        uses_cache = replayable = True

        def forward(self, x, *, seq):
            seq.cache.states[self] = x
            return x

    with pytest.raises(RuntimeError, match="Previous keeps a state"):
        sample(fastseq.LanguageModel(fastseq.Fresh(8).table(V), Previous()), [[1]], 2)
