from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array, DropoutDraw, Norm
from fastseq.layers.base import Layer, as_rows, as_weight


class LayerNorm(Layer):
    """gamma * (x - mean) / sqrt(variance + eps) + beta, over the last axis of x. gamma and beta are (D,)."""

    def __init__(self, gamma: Array, beta: Array, eps: float = 1e-5) -> None:
        super().__init__(gamma, beta)
        self.eps = checks.positive("eps", eps)

    def _check_weights(self) -> list[Array]:
        gamma = as_weight("gamma", self.params[0], ("D",))
        if len(gamma) == 0:
            raise ValueError("gamma is empty, but a row needs one value at least to have a mean")
        return [gamma, as_weight("beta", self.params[1], gamma.shape, gamma)]

    def _forward(
        self, x: Array, branch: Array | None = None, draw: DropoutDraw | None = None, want_total: bool = False
    ) -> tuple[Array, Array | None]:
        """-> the norm of the rows x + dropout(branch), and that total if it is wanted"""
        gamma, beta = weights = self._weights()
        backend, norm = backend_for(gamma), Norm(gamma, beta, checks.positive("eps", self.eps))
        out, total, saved = backend.add_norm_forward(x, branch, draw, norm, want_total)
        self._saved = backend, saved, weights, x.shape
        return out, total

    def _backward(self, dout: Array, dtotal: Array | None = None) -> tuple[Array, Array | None]:
        """-> dx, dbranch"""
        backend, saved, weights, _ = self._recall()
        return backend.add_norm_backward(saved, dout, dtotal, *self._checked_grads(weights))

    def forward(self, x: ArrayLike) -> Array:
        gamma, _ = self._weights()
        x = checks.floats("x", x, like=gamma)
        checks.shape("x", x, (*x.shape[:-1], len(gamma)))
        out, _ = self._forward(as_rows(x))
        self._saved = *self._saved[:-1], x.shape
        return out.reshape(x.shape)

    def backward(self, dout: ArrayLike) -> Array:
        *_, weights, shape = self._recall()
        return self._backward(as_rows(checks.floats("dout", dout, shape, weights[0])))[0].reshape(shape)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.params[0])})"
