from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.layers.base import Layer, as_rows, as_weight


def affine_weights(W: Array, b: Array) -> list[Array]:
    W = as_weight("W", W, ("D", "H"))
    return [W, as_weight("b", b, W.shape[1:], W)]


class TimeAffine(Layer):
    """x W + b at every step. W is (D, H), b is (H,), and (N, T, D) becomes (N, T, H)."""

    def __init__(self, W: Array, b: Array) -> None:
        super().__init__(W, b)

    def _weights(self) -> list[Array]:
        return affine_weights(*self.params)

    def forward(self, x: ArrayLike) -> Array:
        W, b = self._weights()
        x = checks.floats("x", x, ("N", "T", len(W)), W)
        self._remember(x, W)
        backend, rows, *_ = self._saved
        return backend.affine_forward(rows, W, b).reshape(*x.shape[:2], len(b))

    def _remember(self, x: Array, W: Array) -> None:
        self._saved = backend_for(W), as_rows(x), W, x.shape[:2]

    def backward(self, dout: ArrayLike) -> Array:
        backend, rows, W, steps = self._recall()
        dout = checks.floats("dout", dout, (*steps, W.shape[1]), W)
        return backend.affine_backward(rows, W, as_rows(dout), *self._checked_grads([W.shape, W.shape[1:]], W)).reshape(
            *steps, len(W)
        )

    def __repr__(self) -> str:
        return "{}({} -> {})".format(type(self).__name__, *self.params[0].shape)
