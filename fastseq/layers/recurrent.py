"""Recurrent layers over whole sequences."""

from typing import Any, ClassVar

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array, Cell
from fastseq.backends.devices import array_module
from fastseq.layers.base import Layer, as_weight

GATES = {"tanh": 1, "lstm": 4, "gru": 3}


def cell_weights(params: list[Array], gates: int, suffix: str = "") -> list[Array]:
    Wx, Wh, *bias = params
    checks.weight(f"Wh{suffix}", Wh, ("H", "H" if gates == 1 else f"{gates}H"))
    width = gates * len(Wh)
    checks.shape(f"Wh{suffix}", Wh, (len(Wh), width))
    Wx = as_weight(f"Wx{suffix}", Wx, ("D", width))
    return [Wx, as_weight(f"Wh{suffix}", Wh, Wh.shape, Wx), *(as_weight(f"b{suffix}", b, (width,), Wx) for b in bias)]


class CellLayer(Layer):
    """The weights of a cell, and the two calls that run it for one step or for many."""

    _cell: ClassVar[Cell]

    def __init__(self, Wx: Array, Wh: Array, b: Array | None) -> None:
        super().__init__(*((Wx, Wh) if b is None and self._cell == "gru" else (Wx, Wh, b)))

    def _check_weights(self) -> list[Array]:
        return cell_weights(self.params, GATES[self._cell])

    def _run(
        self, weights: list[Array], xs: Array, state: list[Any], lengths: Array | None = None
    ) -> tuple[Array, Any]:
        """-> hs, and the last state"""
        Wx, Wh, *bias = weights
        backend, self._saved = backend_for(Wx), None  # frees the last gates for reuse
        hs, last, saved = backend.recurrent_forward(self._cell, xs, Wx, Wh, bias[0] if bias else None, state, lengths)
        self._saved = hs.shape, weights, backend, saved
        return hs, last

    def _run_backward(self, dhs: Array, dc: Array | None = None) -> tuple[Array, Any]:
        """-> dxs, and the gradient of the first state"""
        _, weights, backend, saved = self._saved
        dWx, dWh, *db = self._checked_grads(weights)
        return backend.recurrent_backward(saved, dhs, dWx, dWh, db[0] if db else None, dc)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.params[0])} -> {len(self.params[1])})"


class RecurrentLayer(CellLayer):
    """Runs a cell over (N, T, D) to give (N, T, H).

    `h` is the last state, which a stateful layer carries into its next forward. After backward, `dh` is
    the gradient of the first state.
    """

    _state_names: ClassVar[tuple[str, ...]] = ("h",)

    def __init__(self, Wx: Array, Wh: Array, b: Array | None, stateful: bool = False) -> None:
        super().__init__(Wx, Wh, b)
        self.stateful = stateful
        self.h: Array | None = None
        self.dh: Array | None = None
        self.reset_state()

    def _first_state(self, name: str, batch: int, Wh: Array) -> Array | None:
        value = getattr(self, name) if self.stateful else None
        if value is None:
            return None
        state = checks.floats(f"the state {name}", value, ("N", len(Wh)), Wh)
        if len(state) != batch:
            raise ValueError(
                f"xs has batch size {batch}, but the state {name} has {len(state)}; "
                "call reset_state() before changing the batch size"
            )
        return state

    def forward(self, xs: ArrayLike, lengths: ArrayLike | None = None) -> Array:
        """Past a sequence's length, its input has no effect, its output is zero and its state stands still."""
        Wx, Wh, *_ = weights = self._weights()
        xs = checks.floats("xs", xs, ("N", "T", len(Wx)), Wx)
        ends = None if lengths is None else checks.lengths(lengths, len(xs), xs.shape[1], Wx)
        hs, last = self._run(weights, xs, [self._first_state(name, len(xs), Wh) for name in self._state_names], ends)
        for name, value in zip(self._state_names, last, strict=True):
            setattr(self, name, value)
        return hs

    def backward(self, dhs: ArrayLike) -> Array:
        shape, weights, *_ = self._recall()
        dxs, (self.dh, *_) = self._run_backward(checks.floats("dhs", dhs, shape, weights[0]))
        return dxs

    def set_state(self, h: Array | None) -> None:
        self.h = h

    def reset_state(self) -> None:
        for name in self._state_names:
            setattr(self, name, None)

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, stateful={self.stateful})"


class TimeRNN(RecurrentLayer):
    """h = tanh(x Wx + h Wh + b), with Wx (D, H), Wh (H, H) and b (H,)."""

    _cell = "tanh"


class TimeLSTM(RecurrentLayer):
    """An LSTM with Wx (D, 4H), Wh (H, 4H) and b (4H,).

    x Wx + h Wh + b holds the gates f, g, i and o side by side; g goes through tanh and the others through
    the sigmoid. Then c = f c + g i and h = o tanh(c).
    """

    _cell, _state_names = "lstm", ("h", "c")
    c: Array | None

    def set_state(self, h: Array | None, c: Array | None = None) -> None:
        self.h, self.c = h, c


class TimeGRU(RecurrentLayer):
    """A GRU with Wx (D, 3H), Wh (H, 3H) and b (3H,) or no bias. Their columns are z, r and the candidate.

    z, r = sigmoid(x Wx + h Wh + b); candidate = tanh(x Wx + (r h) Wh + b); h = (1 - z) h + z candidate.
    """

    _cell = "gru"

    def __init__(self, Wx: Array, Wh: Array, b: Array | None = None, stateful: bool = False) -> None:
        super().__init__(Wx, Wh, b, stateful)


def _reversed_in_time(x: Array, lengths: Array | None) -> Array:
    """Each sequence back to front, with its padding left at the end."""
    if lengths is None:
        return x[:, ::-1]
    xp = array_module(x)
    steps, ends = xp.arange(x.shape[1]), lengths[:, None]
    return x[xp.arange(len(x))[:, None], xp.where(steps < ends, ends - 1 - steps, steps)]


class TimeBiLSTM(Layer):
    """`forward_lstm` reads each sequence from its start and `backward_lstm` from its end.

    (N, T, D) becomes (N, T, H1 + H2), their outputs side by side.
    """

    def __init__(
        self, Wx1: Array, Wh1: Array, b1: Array, Wx2: Array, Wh2: Array, b2: Array, stateful: bool = False
    ) -> None:
        for suffix, weights in ("1", [Wx1, Wh1, b1]), ("2", [Wx2, Wh2, b2]):
            cell_weights(weights, GATES["lstm"], suffix)
        self.forward_lstm, self.backward_lstm = TimeLSTM(Wx1, Wh1, b1, stateful), TimeLSTM(Wx2, Wh2, b2, stateful)
        checks.weight("Wx2", Wx2, (len(Wx1), "4H"), Wx1)
        self.params = self.forward_lstm.params + self.backward_lstm.params
        self.grads = self.forward_lstm.grads + self.backward_lstm.grads

    def forward(self, xs: ArrayLike, lengths: ArrayLike | None = None) -> Array:
        Wx = self.forward_lstm.params[0]
        xs = checks.floats("xs", xs, ("N", "T", len(Wx)), Wx)
        ends = None if lengths is None else checks.lengths(lengths, len(xs), xs.shape[1], Wx)
        options = {} if ends is None else {"lengths": ends}  # a part put in by the caller may not take them
        ahead = self.forward_lstm.forward(xs, **options)
        back = self.backward_lstm.forward(_reversed_in_time(xs, ends), **options)
        hs = array_module(xs).concatenate([ahead, _reversed_in_time(back, ends)], axis=2)
        self._saved = hs.shape, ahead.shape[2], ends, Wx
        return hs

    def backward(self, dhs: ArrayLike) -> Array:
        shape, split, ends, Wx = self._recall()
        dhs = checks.floats("dhs", dhs, shape, Wx)
        dxs = self.forward_lstm.backward(dhs[:, :, :split])
        dxs += _reversed_in_time(self.backward_lstm.backward(_reversed_in_time(dhs[:, :, split:], ends)), ends)
        return dxs

    def reset_state(self) -> None:
        self.forward_lstm.reset_state()
        self.backward_lstm.reset_state()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.forward_lstm}, {self.backward_lstm})"
