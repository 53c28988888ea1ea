import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastseq import ScaledDotProductAttention, TimeAttention
from fastseq.backends.cpu import _fastseq_kernels as kernels
from tests.helpers import assert_close, assert_same_bits, f32, normal


def column(*values):
    return f32(values).reshape(1, 1, -1, 1)


def both_passes(layer, q, k, v, mask=None):
    out = layer.forward(q, k, v, mask)
    return [out, *layer.backward(normal(*out.shape, seed=3))]


def weights_by_loops(q, k, mask, causal, scale):
    weights = np.zeros((*q.shape[:3], k.shape[2]))
    for n, h, i in np.ndindex(q.shape[:3]):
        last = i + k.shape[2] - q.shape[2]
        seen = [j for j in range(k.shape[2]) if mask[n, h, i, j] and (j <= last or not causal)]
        exps = np.exp(scale * (k[n, h, seen].astype(float) @ q[n, h, i]))
        weights[n, h, i, seen] = exps / exps.sum()
    return weights


@given(
    sizes=st.tuples(st.integers(1, 2), st.integers(1, 2), st.integers(1, 80), st.integers(1, 150)),
    width=st.integers(1, 20),
    stretched=st.tuples(*[st.booleans()] * 4),
    share=st.sampled_from([0.02, 0.5, 1]),
    causal=st.booleans(),
    scale=st.sampled_from([None, 1.0]),
)
def test_matches_a_direct_loop(sizes, width, stretched, share, causal, scale):
    N, heads, Tq, Tk = sizes
    q, k, v = (normal(N, heads, T, width, seed=i) for i, T in enumerate((Tq, Tk, Tk)))
    mask = np.random.default_rng(0).random([1 if s else n for n, s in zip(sizes, stretched, strict=True)]) < share
    weights = weights_by_loops(q, k, np.broadcast_to(mask, sizes), causal, scale or width**-0.5)
    layer, calls = ScaledDotProductAttention(causal, scale=scale), kernels.call_count()
    assert_close(layer.forward(q, k, v, mask), weights @ v)
    assert_close(layer.weights(), weights)
    assert kernels.call_count() == calls + 2


def test_a_query_that_sees_nothing(either_backend):
    mask = np.array([[True, True], [False, False]])
    out, dq, dk, dv = both_passes(ScaledDotProductAttention(), *normal(3, 1, 1, 2, 4), mask)
    assert out[0, 0, 0].all() and not out[0, 0, 1].any() and not dq[0, 0, 1].any()
    assert np.isfinite([dq, dk, dv]).all()


def test_a_masked_nan_key(either_backend):
    layer = ScaledDotProductAttention()
    assert layer.forward(column(0), column(0, np.nan), column(1, 5), [True, False]).item() == 1


@pytest.mark.parametrize("poison", [np.nan, np.inf, 1e38])
def test_masked_keys_values_and_queries_have_no_effect(poison, either_backend):
    q, k, v = normal(3, 1, 2, 150, 8)
    real = ~np.isin(np.arange(150), [0, 7, 100, 149])
    mask = real & real[:, None]
    expected = both_passes(ScaledDotProductAttention(True), q, k, v, mask)
    for x in q, k, v:
        x[:, :, ~real] = poison
    for result, wanted in zip(both_passes(ScaledDotProductAttention(True), q, k, v, mask), expected, strict=True):
        assert_close(result, wanted)


def test_a_nan_in_the_future_does_not_reach_the_past(either_backend):
    q, k, v = normal(3, 1, 1, 70, 8)
    expected = both_passes(ScaledDotProductAttention(True), q, k, v)
    k[:, :, 40] = v[:, :, 40] = np.nan
    out, dq, _, _ = both_passes(ScaledDotProductAttention(True), q, k, v)
    assert_close([out[:, :, :40], dq[:, :, :40]], [x[:, :, :40] for x in expected[:2]])
    assert np.isnan(out[:, :, 40:]).all()


def test_a_float_mask_is_refused_with_the_polarity():
    with pytest.raises(TypeError, match="mask must be boolean, with True where a query may attend"):
        ScaledDotProductAttention().forward(column(0), column(0, 0), column(1, 5), [1.0, 0.0])


def test_a_mask_that_does_not_broadcast():
    with pytest.raises(ValueError, match=r"mask has shape \(3,\), .* = \(1, 1, 1, 2\)"):
        ScaledDotProductAttention().forward(column(0), column(0, 0), column(1, 5), np.ones(3, bool))


def test_causal_aligns_the_last_query_with_the_last_key(either_backend):
    out = ScaledDotProductAttention(causal=True).forward(column(0), column(0, 0, 0), column(1, 2, 3))
    assert out.item() == pytest.approx(2)


def test_cached_decoding_equals_uncached(either_backend):
    (q, k, v), layer = normal(3, 2, 2, 140, 8), ScaledDotProductAttention(causal=True)
    steps = [layer.forward(q[:, :, t : t + 1], k[:, :, : t + 1], v[:, :, : t + 1]) for t in range(140)]
    assert_close(np.concatenate(steps, axis=2), layer.forward(q, k, v), 1e-6)


def test_large_scores_do_not_overflow(either_backend):
    out = ScaledDotProductAttention().forward(column(1e4, -1e4), column(1e4, 2e4), column(1, 5))
    assert out.ravel().tolist() == [5, 1]


def test_dropout_falls_on_the_weights_and_only_in_training(either_backend):
    (q, k), identity = normal(2, 1, 1, 200, 4), np.eye(200, dtype="f")[None, None]
    layer = ScaledDotProductAttention(dropout=0.25)
    dropped, weights = layer.forward(q, k, identity), layer.weights()
    assert (dropped == 0).mean() == pytest.approx(0.25, abs=0.01)
    assert_close(dropped, np.where(dropped == 0, 0, weights / 0.75))
    layer.train_flg = False
    assert_same_bits([layer.forward(q, k, identity)], [ScaledDotProductAttention().forward(q, k, identity)])


def test_weights_before_forward():
    with pytest.raises(RuntimeError, match="weights needs forward"):
        ScaledDotProductAttention().weights()


def test_a_dropout_ratio_in_the_place_of_causal():
    with pytest.raises(TypeError, match="causal must be True or False"):
        ScaledDotProductAttention(0.1)


@pytest.mark.parametrize("S", [128, 129])
def test_time_attentions_weights_survive_edits_to_its_inputs(either_backend, S):
    layer, source, queries = TimeAttention(), normal(2, S, 4), normal(2, 3, 4)
    exps = np.exp(queries @ source.mT)
    queries += layer.forward(source, queries)
    source[...] = 0
    assert_close(np.stack(layer.attention_weights, axis=1), exps / exps.sum(axis=2, keepdims=True))


def test_time_attention_gives_the_weights_of_its_last_forward(either_backend):
    layer = TimeAttention()
    assert layer.attention_weights is None
    for T in 2, 3:
        source, queries = normal(2, 5, 4), normal(2, T, 4)
        layer.backward(layer.forward(source, queries))
        exps = np.exp(queries @ source.mT)
        assert_close(np.stack(layer.attention_weights, axis=1), exps / exps.sum(axis=2, keepdims=True))
