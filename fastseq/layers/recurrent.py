from typing import ClassVar

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array, Cell
from fastseq.backends.devices import array_module
from fastseq.layers.base import Layer, as_weight


class RecurrentLayer(Layer):
    """Runs a cell over (N, T, D) to give (N, T, H).

    `h` is the last state, which a stateful layer carries into its next forward. After backward, `dh` is
    the gradient of the first state.
    """

    _cell: ClassVar[Cell]
    _gates: ClassVar[int]
    _state_names: ClassVar[tuple[str, ...]]

    def __init__(self, Wx: Array, Wh: Array, b: Array, stateful: bool = False) -> None:
        super().__init__(Wx, Wh, b)
        self.stateful = stateful
        self.h: Array | None = None
        self.dh: Array | None = None
        self.reset_state()

    def _weights(self) -> list[Array]:
        Wx, Wh, b = self.params
        checks.weight("Wh", Wh, ("H", "H" if self._gates == 1 else f"{self._gates}H"))
        width = self._gates * len(Wh)
        checks.shape("Wh", Wh, (len(Wh), width))
        Wx = as_weight("Wx", Wx, ("D", width))
        return [Wx, as_weight("Wh", Wh, Wh.shape, Wx), as_weight("b", b, (width,), Wx)]

    def _first_state(self, name: str, batch: int, Wh: Array) -> Array:
        value = getattr(self, name) if self.stateful else None
        if value is None:
            return array_module(Wh).zeros((batch, len(Wh)), Wh.dtype)
        state = checks.floats(f"the state {name}", value, ("N", len(Wh)), Wh)
        if len(state) != batch:
            raise ValueError(
                f"xs has batch size {batch}, but the state {name} has {len(state)}; "
                "call reset_state() before changing the batch size"
            )
        return state

    def forward(self, xs: ArrayLike) -> Array:
        Wx, Wh, b = self._weights()
        xs = checks.floats("xs", xs, ("N", "T", len(Wx)), Wx)
        state = [self._first_state(name, len(xs), Wh) for name in self._state_names]
        backend, self._saved = backend_for(Wx), None  # frees the last gates for reuse
        hs, last_state, saved = backend.recurrent_forward(self._cell, xs, Wx, Wh, b, state)
        for name, value in zip(self._state_names, last_state, strict=True):
            setattr(self, name, value)
        self._saved = backend, saved, hs.shape, Wx, [Wx.shape, Wh.shape, b.shape]
        return hs

    def backward(self, dhs: ArrayLike) -> Array:
        backend, saved, shape, Wx, weight_shapes = self._recall()
        dhs = checks.floats("dhs", dhs, shape, Wx)
        dxs, self.dh = backend.recurrent_backward(saved, dhs, *self._checked_grads(weight_shapes, Wx))
        return dxs

    def reset_state(self) -> None:
        for name in self._state_names:
            setattr(self, name, None)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.params[0])} -> {len(self.params[1])}, stateful={self.stateful})"


class TimeRNN(RecurrentLayer):
    """h = tanh(x Wx + h Wh + b), with Wx (D, H), Wh (H, H) and b (H,)."""

    _cell, _gates, _state_names = "tanh", 1, ("h",)

    def set_state(self, h: Array | None) -> None:
        self.h = h


class TimeLSTM(RecurrentLayer):
    """An LSTM with Wx (D, 4H), Wh (H, 4H) and b (4H,).

    x Wx + h Wh + b holds the gates f, g, i and o side by side; g goes through tanh and the others through
    the sigmoid. Then c = f c + g i and h = o tanh(c).
    """

    _cell, _gates, _state_names = "lstm", 4, ("h", "c")
    c: Array | None

    def set_state(self, h: Array | None, c: Array | None = None) -> None:
        self.h, self.c = h, c
