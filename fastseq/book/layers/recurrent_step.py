"""A single step of each recurrent layer. The caller passes the state in, and gets the next state back."""

from typing import Any

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module
from fastseq.layers.recurrent import CellLayer, CellPass


class StepLayer(CellLayer):
    def _step(self, x: ArrayLike, **state: ArrayLike) -> Any:
        """Return the next state."""
        Wx, Wh, *_ = self._weights()
        x = checks.floats("x", x, ("N", len(Wx)), Wx)
        parts = [checks.floats(name, part, (len(x), len(Wh)), Wx) for name, part in state.items()]
        return self._run(x[:, None], parts).state

    def _step_backward(self, **dstate: ArrayLike) -> Any:
        """Return dx, and the gradient of each part of the previous state."""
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
        """Return the next hidden state (N, H), given the input `x` (N, D) and the previous one, `h_prev` (N, H)."""
        return self._step(x, h_prev=h_prev)[0]

    def backward(self, dh_next: ArrayLike) -> tuple[Array, Array]:
        """Fill `grads`, and return ``(dx, dh_prev)`` given `dh_next` (N, H)."""
        return self._step_backward(dh_next=dh_next)


class RNN(SingleStateStep):
    """One time step of a plain recurrent network.

    ::

        h_next = tanh(x @ Wx + h_prev @ Wh + b)

    Parameters
    ----------
    Wx : array of shape (D, H)
        The input weights.
    Wh : array of shape (H, H)
        The recurrent weights.
    b : array of shape (H,) or None
        The bias.

    See Also
    --------
    TimeRNN : The same over whole sequences.
    """

    _cell = "tanh"


class GRU(SingleStateStep):
    """One time step of a gated recurrent unit.

    Each weight holds three parts side by side, for the update gate z, the reset gate r and the candidate n. The reset
    gate is applied before the matmul. ::

        z = sigmoid(x @ Wx_z + h_prev @ Wh_z + b_z)
        r = sigmoid(x @ Wx_r + h_prev @ Wh_r + b_r)
        n = tanh(x @ Wx_n + (r * h_prev) @ Wh_n + b_n)
        h_next = (1 - z) * h_prev + z * n

    Parameters
    ----------
    Wx : array of shape (D, 3 * H)
        The input weights.
    Wh : array of shape (H, 3 * H)
        The recurrent weights.
    b : array of shape (3 * H,), optional
        The bias.

    See Also
    --------
    TimeGRU : The same over whole sequences.
    """

    _cell = "gru"

    def __init__(self, Wx: Array, Wh: Array, b: Array | None = None) -> None:
        super().__init__(Wx, Wh, b)


class LSTM(StepLayer):
    """One time step of a long short-term memory network.

    Each weight holds four parts side by side, for the forget gate f, the candidate g, the input gate i and the output
    gate o. ::

        f, g, i, o = split(x @ Wx + h_prev @ Wh + b, 4)
        c_next = sigmoid(f) * c_prev + sigmoid(i) * tanh(g)
        h_next = sigmoid(o) * tanh(c_next)

    Parameters
    ----------
    Wx : array of shape (D, 4 * H)
        The input weights.
    Wh : array of shape (H, 4 * H)
        The recurrent weights.
    b : array of shape (4 * H,) or None
        The bias.

    See Also
    --------
    TimeLSTM : The same over whole sequences.
    """

    _cell = "lstm"

    def forward(self, x: ArrayLike, h_prev: ArrayLike, c_prev: ArrayLike) -> tuple[Array, Array]:
        """Return ``(h_next, c_next)``, given the input `x` (N, D) and the states `h_prev` and `c_prev`, each (N, H)."""
        h, c = self._step(x, h_prev=h_prev, c_prev=c_prev)
        return h, c

    def backward(self, dh_next: ArrayLike, dc_next: ArrayLike) -> tuple[Array, Array, Array]:
        """Fill `grads`, and return ``(dx, dh_prev, dc_prev)`` given `dh_next` and `dc_next`, each (N, H).

        Either gradient may also be a plain number, such as the 0 with which a loop over the steps begins.
        """
        return self._step_backward(dh_next=dh_next, dc_next=dc_next)
