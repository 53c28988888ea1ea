from typing import ClassVar

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.layers.base import Layer, as_rows, as_weight, list_entry


def affine_weights(W: Array, *bias: Array) -> list[Array]:
    W = as_weight("W", W, ("D", "H"))
    return [W, *(as_weight("b", b, W.shape[1:], W) for b in bias)]


class ProductLayer(Layer):
    """x W over the last axis of x, plus the bias if there is one."""

    _leading_axes: ClassVar[tuple[str, ...] | None] = None  # None: any
    x: Array | None = None  # the last input

    def _check_weights(self) -> list[Array]:
        return affine_weights(*self.params)

    def forward(self, x: ArrayLike) -> Array:
        return self._multiply("x", x)

    def _multiply(self, name: str, x: ArrayLike) -> Array:
        W, *bias = weights = self._weights()
        x = checks.floats(name, x, like=W)
        checks.shape(name, x, (*(self._leading_axes or x.shape[:-1]), len(W)))
        self._remember(x, weights)
        backend, rows, *_ = self._saved
        return backend.affine_forward(rows, W, bias[0] if bias else None).reshape(*x.shape[:-1], W.shape[1])

    def _remember(self, x: Array, weights: list[Array]) -> None:
        self.x, self._saved = x, (backend_for(x), as_rows(x), weights, x.shape)

    def backward(self, dout: ArrayLike) -> Array:
        backend, rows, weights, shape = self._recall()
        W = weights[0]
        dout = checks.floats("dout", dout, (*shape[:-1], W.shape[1]), W)
        dW, *db = self._checked_grads(weights)
        return backend.affine_backward(rows, W, as_rows(dout), dW, db[0] if db else None).reshape(shape)

    def __repr__(self) -> str:
        return "{}({} -> {})".format(type(self).__name__, *self.params[0].shape)


class MatMul(ProductLayer):
    """x W. W is (D, H), and (..., D) becomes (..., H)."""

    def __init__(self, W: Array) -> None:
        super().__init__(W)


class Affine(ProductLayer):
    """x W + b. W is (D, H), b is (H,), and (..., D) becomes (..., H)."""

    def __init__(self, W: Array, b: Array) -> None:
        super().__init__(W, b)


class TimeAffine(Affine):
    """x W + b at every step. W is (D, H), b is (H,), and (N, T, D) becomes (N, T, H)."""

    _leading_axes = ("N", "T")


class Simple_TimeAffine(TimeAffine):
    """`TimeAffine`, with its weights and gradients also named `W`, `b`, `dW` and `db`."""

    W, b, dW, db = list_entry("params", 0), list_entry("params", 1), list_entry("grads", 0), list_entry("grads", 1)

    def forward(self, xs: ArrayLike) -> Array:
        return self._multiply("xs", xs)
