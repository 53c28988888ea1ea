"""The product with a weight matrix. Attention, feed-forward and output layers all hold one of these."""

from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Activation, Array, Saved
from fastseq.layers.base import Layer, Remake, as_rows, as_weight, list_entry
from fastseq.layers.protocol.calling import fusable, is_stock
from fastseq.layers.protocol.clock import tick
from fastseq.layers.protocol.modes import saves_for_backward
from fastseq.layers.sequences import Sequences
from fastseq.optim.frozen import is_frozen


class Product(NamedTuple):
    x: Array
    weights: list[Array]
    remake: Remake | None = None  # if x is only a stand-in of the same shape


_new_tuple = tuple.__new__  # in half the time of a named tuple's own constructor


class Activated(NamedTuple):
    y: Array
    slopes: Saved


def bias_of(weights: list[Array]) -> Array | None:
    return weights[1] if len(weights) > 1 else None


def check_affine(W_name: str, W: Array, b_name: str, b: Array | None, shape: checks.Shape = ("D", "H")) -> None:
    """For a layer that is about to make an `Affine` of weights that its caller knows by other names."""
    checks.weight(W_name, W, shape)
    if b is not None:
        checks.weight(b_name, b, W.shape[1:], W)


class ProductLayer(Layer):
    """x W over the last axis of x, plus the bias if there is one."""

    uses_cache = True
    x: Array | None = None  # the last input
    _input_name: ClassVar[str] = "x"

    def _check_weights(self) -> list[Array]:
        W, *bias = self._own_params
        W = as_weight("W", W, ("D", "H"))
        return [W, *(as_weight("b", b, W.shape[1:], W) for b in bias)]

    def _take(self, x: ArrayLike, weights: list[Array], over_time: bool = False) -> Array:
        """Checks the input, and keeps it for backward."""
        W = weights[0]
        x = checks.floats(self._input_name, x, None, W)
        if over_time or not x.ndim or x.shape[-1] != len(W):
            checks.shape(self._input_name, x, ("N", "T", len(W)) if over_time else (*x.shape[:-1], len(W)))
        self.ran_at = tick()
        if saves_for_backward():
            self.x = x
            self._saved = _new_tuple(Product, (x, weights, None))
        else:
            self.x = self._saved = None
        return x

    def _taped_parts(self) -> list[Any] | None:
        return []

    def _let_go(self, x: Array, remake: Remake) -> None:
        if self.x is x and self._own_grads and is_frozen(self._own_grads[0]) and is_stock(self, ProductLayer):
            self._saved = self._saved._replace(x=np.broadcast_to(np.zeros((), x.dtype), x.shape), remake=remake)
            self.x = None

    def _forget(self) -> None:
        super()._forget()
        self.x = None

    @fusable
    def forward(self, x: ArrayLike, *, seq: Sequences | None = None) -> Array:
        """(..., D) -> (..., H): x W + b"""
        weights = self._weights()
        x = self._take(x, weights, self._needs_steps and seq is None)
        b = weights[1] if len(weights) > 1 else None
        if x.ndim == 2:
            return backend_for(x).affine_forward(x, weights[0], b)
        y = backend_for(x).affine_forward(as_rows(x), weights[0], b)
        return y.reshape(*x.shape[:-1], y.shape[1])

    def _activated(self, x: ArrayLike, activation: Activation) -> Activated:
        """`forward`, with an activation applied to each part of the result while that is in cache."""
        weights = self._weights()
        x = self._take(x, weights)
        y, slopes = backend_for(x).activated_affine(
            as_rows(x), weights[0], bias_of(weights), activation, saves_for_backward()
        )
        return Activated(y if x.ndim == 2 else y.reshape(*x.shape[:-1], y.shape[1]), slopes)

    @fusable
    def backward(self, dout: ArrayLike) -> Array:
        return self._backward_through(dout, None)

    def _backward_through(self, dout: ArrayLike, slopes: Saved) -> Array:
        """`backward`, and on through the activation that gave the input, if its slopes are given."""
        x, weights, remake = self._saved or self._recall()
        W = weights[0]
        shape = x.shape
        dout = checks.floats("dout", dout, shape[:-1] + W.shape[1:], W)
        dW, db = self._gradients(weights, 2)
        if dW is not None and remake is not None:
            x = remake()
        if len(shape) == 2:
            return backend_for(W).affine_backward(x, W, dout, dW, db, slopes)
        return backend_for(W).affine_backward(as_rows(x), W, as_rows(dout), dW, db, slopes).reshape(shape)

    def __repr__(self) -> str:
        return "{}({} -> {})".format(type(self).__name__, *self._weights()[0].shape)


class MatMul(ProductLayer):
    """x W. W is (D, H), and (..., D) becomes (..., H)."""

    def __init__(self, W: Array) -> None:
        checks.weight("W", W)
        super().__init__(W=W)


class Affine(ProductLayer):
    """x W + b. W is (D, H), b is (H,) or None, and (..., D) becomes (..., H)."""

    def __init__(self, W: Array, b: Array | None = None) -> None:
        checks.weight("W", W)
        super().__init__(W=W, b=b)


class TimeAffine(Affine):
    """x W + b at every step. W is (D, H), b is (H,) or None, and (N, T, D) becomes (N, T, H)."""

    _needs_steps = True


class Simple_TimeAffine(TimeAffine):
    """`TimeAffine`, with its weights and gradients also named `W`, `b`, `dW` and `db`."""

    _input_name = "xs"
    W = list_entry("params", 0)
    b = list_entry("params", 1)
    dW = list_entry("grads", 0)
    db = list_entry("grads", 1)

    def forward(self, xs: ArrayLike, *, seq: Sequences | None = None) -> Array:
        return super().forward(xs, seq=seq)
