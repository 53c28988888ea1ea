import math

import numpy as np
import pytest

from fastseq import GRU, LSTM, RNN, TimeBiLSTM, TimeGRU, TimeLSTM, TimeRNN
from tests.helpers import assert_close, assert_same_bits, f32, normal


@pytest.fixture(params=[(TimeRNN, 1), (TimeLSTM, 4), (TimeGRU, 3)], ids=["rnn", "lstm", "gru"])
def make(request):
    kind, gates = request.param
    shapes = (3, 5 * gates), (5, 5 * gates), (5 * gates,)
    return lambda stateful, dtype="f": kind(*(normal(*shape, seed=1, dtype=dtype) for shape in shapes), stateful)


def test_lstm_gates_are_f_g_i_o(either_backend):
    layer = TimeLSTM(np.zeros((1, 4), "f"), np.zeros((1, 4), "f"), f32([0.1, 0.2, 0.3, 0.4]), stateful=True)
    layer.set_state(f32([[0]]), f32([[2]]))
    f, i, o = (1 / (1 + math.exp(-x)) for x in (0.1, 0.3, 0.4))
    c = 2 * f + math.tanh(0.2) * i
    assert_close(layer.forward(np.zeros((1, 1, 1))), [[[o * math.tanh(c)]]], 1e-6)
    assert_close(layer.c, [[c]], 1e-6)


def test_a_stateful_layer_continues_and_a_stateless_one_does_not(make, either_backend):
    xs, stateful, stateless = normal(2, 6, 3), make(True), make(False)
    whole = stateless.forward(xs)
    assert_close(np.hstack([stateful.forward(xs[:, :2]), stateful.forward(xs[:, 2:])]), whole, 1e-6)
    stateful.reset_state()
    assert_same_bits([stateless.forward(xs), stateful.forward(xs)], [whole, whole])


def test_the_state_is_replaced_and_aliases_nothing(make, either_backend):
    layer, xs = make(True), normal(2, 1, 3)
    hs = layer.forward(xs)
    state = [x for x in (layer.h, getattr(layer, "c", None)) if x is not None]
    before = [x.copy() for x in state]
    assert (layer.h == hs[:, -1]).all()
    layer.backward(hs)
    hs.fill(9)
    layer.forward(xs)
    assert_same_bits(state, before)

    expected = [layer.backward(hs), *(grad.copy() for grad in layer.grads)]
    for x in *state, layer.h, getattr(layer, "c", layer.h):
        x.fill(np.nan)
    assert_same_bits([layer.backward(hs), *layer.grads], expected)


def test_setting_h_clears_c():
    layer = TimeLSTM(normal(3, 8), normal(2, 8), normal(8), stateful=True)
    layer.forward(normal(1, 2, 3))
    layer.set_state(layer.h)
    assert layer.c is None


def test_dh_is_the_gradient_of_the_first_state(make):
    layer = make(True, np.float64)
    xs, h, direction = normal(2, 4, 3), normal(2, 5, dtype=float), normal(2, 5, dtype=float)

    def total(step):
        layer.set_state(h + step * direction)
        return layer.forward(xs).sum()

    estimate = (total(1e-6) - total(-1e-6)) / 2e-6
    layer.backward(np.ones((2, 4, 5)))
    assert (layer.dh * direction).sum() == pytest.approx(estimate, rel=1e-4)


def test_a_new_batch_size_mentions_reset_state(make):
    layer = make(True)
    layer.forward(normal(2, 1, 3))
    with pytest.raises(ValueError, match=r"batch size 3, but the state h has 2; call reset_state\(\)"):
        layer.forward(normal(3, 1, 3))


def test_saturated_gates_stay_finite(make, either_backend):
    layer = make(False)
    hs = layer.forward(1e30 * normal(2, 3, 3))
    assert np.abs(hs).max() <= 1 and np.isfinite(layer.backward(hs)).all()


def test_nan_is_not_hidden(make, each_isa):
    xs = normal(2, 2, 3)
    xs[0, 0, 0] = np.nan
    hs = make(False).forward(xs)
    assert np.isnan(hs[0]).all() and np.isfinite(hs[1]).all()


def bidirectional(stateful, dtype="f"):
    shapes = (3, 20), (5, 20), (20,), (3, 8), (2, 8), (8,)
    return TimeBiLSTM(*(normal(*shape, seed=i, dtype=dtype) for i, shape in enumerate(shapes)), stateful)


def states(layer):
    parts = [layer.forward_lstm, layer.backward_lstm] if isinstance(layer, TimeBiLSTM) else [layer]
    return [getattr(part, name) for part in parts for name in ("h", "c", "dh") if hasattr(part, name)]


def assert_padding_changes_nothing(make):
    lengths, warm_up, padded = [2, 5, 0, 1], normal(4, 2, 3), make(True)
    width = padded.forward(warm_up).shape[2]
    xs, dhs = normal(4, 5, 3), normal(4, 5, width)
    for n, length in enumerate(lengths):
        xs[n, length:] = dhs[n, length:] = np.nan
    hs, dxs = padded.forward(xs, lengths), padded.backward(dhs)

    totals = [np.zeros_like(grad) for grad in padded.grads]
    for n, length in enumerate(lengths):
        alone = make(True)
        alone.forward(warm_up[[n]])
        assert_close(hs[[n], :length], alone.forward(xs[[n], :length]))
        assert_close(dxs[[n], :length], alone.backward(dhs[[n], :length]))
        assert not hs[n, length:].any() and not dxs[n, length:].any()
        for part, wanted in zip(states(padded), states(alone), strict=True):
            assert_close(part[[n]], wanted)
        totals = [total + grad for total, grad in zip(totals, alone.grads, strict=True)]
    for grad, total in zip(padded.grads, totals, strict=True):
        assert_close(grad, total)


def test_padding_changes_nothing(make, either_backend):
    assert_padding_changes_nothing(make)


def test_padding_changes_nothing_in_both_directions(either_backend):
    assert_padding_changes_nothing(bidirectional)


@pytest.mark.parametrize("lengths", [[1, 4], [-1, 2], [1], [1.0, 2.0]])
def test_bad_lengths_are_named(make, lengths):
    for layer in make(False), bidirectional(False):
        with pytest.raises((TypeError, ValueError), match=r"^lengths "):
            layer.forward(normal(2, 3, 3), lengths)


def test_one_step_at_a_time_equals_the_whole_sequence(make, either_backend):
    xs, layer = normal(1, 4, 3), make(True)
    assert_close(np.hstack([layer.forward(xs[:, [t]]) for t in range(4)]), make(False).forward(xs), 1e-6)


def test_single_steps_chain_into_the_time_layer(make, either_backend):
    whole, xs, dhs = make(False), normal(2, 4, 3), normal(2, 4, 5)
    hs, dxs = whole.forward(xs), whole.backward(dhs)
    kind = {TimeRNN: RNN, TimeLSTM: LSTM, TimeGRU: GRU}[type(whole)]
    steps, state = [kind(*whole.params) for _ in range(4)], [np.zeros((2, 5))] * (2 if kind is LSTM else 1)
    for t, step in enumerate(steps):
        after = step.forward(xs[:, t], *state)
        state = after if kind is LSTM else [after]
        assert_close(state[0], hs[:, t])
    dh, dc = 0, [0] if kind is LSTM else []
    for t in reversed(range(4)):
        dx, dh, *dc = steps[t].backward(dhs[:, t] + dh, *dc)
        assert_close(dx, dxs[:, t])
    for i, grad in enumerate(whole.grads):
        assert_close(sum(step.grads[i] for step in steps), grad)


def test_a_gru_may_have_no_bias(either_backend):
    Wx, Wh, xs = normal(3, 15), normal(5, 15), normal(2, 4, 3)
    bare, zero = TimeGRU(Wx, Wh), TimeGRU(Wx, Wh, np.zeros(15, "f"))
    results = [[layer.forward(xs), layer.backward(np.ones((2, 4, 5))), *layer.grads[:2]] for layer in (bare, zero)]
    assert len(bare.params) == len(bare.grads) == 2
    for result, wanted in zip(*results, strict=True):
        assert_close(result, wanted, 1e-6)
