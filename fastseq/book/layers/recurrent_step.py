"""One step of each recurrent layer, with the state in the caller's hands."""

from typing import Any

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module
from fastseq.layers.recurrent import CellLayer, CellPass


class StepLayer(CellLayer):
    def _step(self, x: ArrayLike, **state: ArrayLike) -> Any:
        """-> the next state"""
        Wx, Wh, *_ = self._weights()
        x = checks.floats("x", x, ("N", len(Wx)), Wx)
        parts = [checks.floats(name, part, (len(x), len(Wh)), Wx) for name, part in state.items()]
        return self._run(x[:, None], parts).state

    def _step_backward(self, **dstate: ArrayLike) -> Any:
        """-> dx, and the gradient of each part of the state before"""
        last: CellPass = self.saved_for_backward()
        like = last.weights[0]
        shape = last.shape[::2]  # (N, H)
        parts = []
        for name, part in dstate.items():
            if isinstance(part, int | float):  # a loop over steps starts from a plain 0
                part = array_module(like).full(shape, part, like.dtype)
            parts.append(checks.floats(name, part, shape, like))
        gradients = self._run_backward(last, parts[0][:, None], *parts[1:])
        return gradients.steps[:, 0], *gradients.state


class SingleStateStep(StepLayer):
    def forward(self, x: ArrayLike, h_prev: ArrayLike) -> Array:
        """-> h_next"""
        return self._step(x, h_prev=h_prev)[0]

    def backward(self, dh_next: ArrayLike) -> tuple[Array, Array]:
        """-> dx, dh_prev"""
        return self._step_backward(dh_next=dh_next)


class RNN(SingleStateStep):
    """One step of `TimeRNN`: x is (N, D) and the states are (N, H)."""

    _cell = "tanh"


class GRU(SingleStateStep):
    """One step of `TimeGRU`: x is (N, D) and the states are (N, H)."""

    _cell = "gru"

    def __init__(self, Wx: Array, Wh: Array, b: Array | None = None) -> None:
        super().__init__(Wx, Wh, b)


class LSTM(StepLayer):
    """One step of `TimeLSTM`: x is (N, D) and the states are (N, H)."""

    _cell = "lstm"

    def forward(self, x: ArrayLike, h_prev: ArrayLike, c_prev: ArrayLike) -> tuple[Array, Array]:
        """-> h_next, c_next"""
        h, c = self._step(x, h_prev=h_prev, c_prev=c_prev)
        return h, c

    def backward(self, dh_next: ArrayLike, dc_next: ArrayLike) -> tuple[Array, Array, Array]:
        """-> dx, dh_prev, dc_prev"""
        return self._step_backward(dh_next=dh_next, dc_next=dc_next)
