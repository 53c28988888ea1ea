"""Sliding-window attention: the layers against an explicit mask, and a KV cache that keeps only the window."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastseq
from fastseq import Engine
from fastseq.generation import engine as engines
from fastseq.layers.attention import windows
from tests.generation.test_engine import assert_follows_the_model, finish
from tests.helpers import assert_close, lively
from tests.models.catalog import SIZES, V


def windowed(*sizes):
    model = lively(fastseq.Llama(V, max_len=4096, **SIZES | {"n_layers": len(sizes)}))
    for block, size in zip(model.stack.blocks, sizes, strict=True):
        block.attention.window = size
    return model


def random_ids(*shape):
    return np.random.default_rng(sum(shape)).integers(0, V, shape)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [1, 3, 70])
def test_a_window_is_a_band_mask(either_backend, causal, window):
    xs, dout = np.random.randn(2, 2, 150, 8).astype(np.float32)
    band = abs(np.arange(150) - np.arange(150)[:, None]) < window
    attention = fastseq.Fresh(8, 0.5).attention(2, causal)
    expected = [attention.forward(xs, mask=band), attention.backward(dout), *(g.copy() for g in attention.grads)]
    attention.window = window
    for found, wanted in zip(
        [attention.forward(xs), attention.backward(dout), *attention.grads], expected, strict=True
    ):
        assert_close(found, wanted, 1e-4)

    q = xs[None]
    masked = fastseq.ScaledDotProductAttention(causal).forward(q, q, q, band)
    assert_close(fastseq.ScaledDotProductAttention(causal, window=window).forward(q, q, q), masked, 1e-5)


def test_a_window_is_refused_where_it_has_no_meaning():
    with pytest.raises(ValueError, match="window"):
        fastseq.Fresh(8).attention(2, window=0)
    with pytest.raises(ValueError, match="a layer with a window"):
        fastseq.Fresh(8).attention(2, window=2).forward(np.ones((1, 2, 8)), np.ones((1, 3, 8)))


def test_a_million_tokens_fit_in_one_pass(compiled):
    """The whole square would take 10^12 scores."""
    v = np.arange(1e6, dtype=np.float32).reshape(1, 1, -1, 1)
    zeros = np.zeros_like(v)
    attention = fastseq.ScaledDotProductAttention(True, window=3)
    assert_close(attention.forward(zeros, zeros, v)[..., 2:, :], v[..., 1:-1, :], 1e-6)
    assert_close(attention.backward(zeros + 1)[2][..., 2:-2, :], zeros[..., 4:, :] + 1, 1e-6)


@pytest.mark.parametrize("sizes", [(1, 1), (5, None), (4, 150, None)])
def test_decoding_gives_the_logits_of_one_pass(either_backend, sizes):
    fastseq.check_decoding(windowed(*sizes), random_ids(2, 330))


def test_the_cache_keeps_only_the_window(compiled):
    sizes = []
    for model in windowed(16, 16), windowed(None, None):
        decoding = model.start_decoding(random_ids(1, 1000))
        for token in random_ids(300, 1):
            decoding.step(token)
        sizes.append(decoding.cache.nbytes // decoding.cache.token_bytes)
    assert sizes[0] <= 16 + windows.REWIND + windows.FEWEST_SPARE
    assert sizes[1] >= 1300


def test_going_back_past_the_window_starts_again_or_is_refused(compiled):
    model = windowed(8, None)
    xs = random_ids(1, 400)
    decoding = model.start_decoding(xs[:, :0])
    for end in [*range(1, 400, 7), 380, 100, 101]:
        assert_close(decoding.step_to(xs[:, :end]), model.predict(xs[:, :end])[:, -1], 1e-4)
    for end in range(102, 400):
        decoding.step_to(xs[:, :end])
    decoding.cache.rewind(399 - windows.REWIND)
    with pytest.raises(ValueError, match="dropped the keys"):
        decoding.cache.rewind(50)


@settings(max_examples=20)
@given(
    actions=st.lists(st.tuples(st.integers(0, 99), st.integers(0, 150), st.integers(0, 60)), min_size=2, max_size=6),
    speculate=st.booleans(),
    cache_mb=st.sampled_from([0, 1]),
)
def test_requests_share_any_prefix_whose_window_is_still_there(actions, speculate, cache_mb):
    model = windowed(3, 20, None)
    engine = Engine(model, max_batch=3, cache_mb=cache_mb, speculate=speculate)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(windows, "FEWEST_SPARE", 1)
        patch.setattr(engines, "SHARED_PROMPT_CHUNK", 30)
        requests = [engine.add(random_ids(90), 5, logprobs=0)]
        for earlier, shared, steps in actions:
            prompt = requests[earlier % len(requests)].tokens[:shared] + [earlier % V] * (1 + earlier % 40)
            requests.append(engine.add(prompt, 50, temperature=0, logprobs=0))
            for _ in range(steps):
                engine.step()
        finish(engine)
    for request in requests:
        assert_follows_the_model(model, request)


def test_the_next_turn_and_a_common_prompt_are_not_read_again(compiled, passes):
    engine = Engine(windowed(8, None), cache_mb=0)
    prompt = random_ids(300).tolist()
    requests = [engine.add([*prompt, token], 200, temperature=0) for token in range(3)]
    finish(engine)
    assert passes[0] == 303
    passes.clear()
    engine.add([*requests[-1].tokens[:-5], *random_ids(9)], 1)
    finish(engine)
    assert passes[0] <= 9
