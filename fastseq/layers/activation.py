"""Activations, as functions and as layers."""

from typing import get_args

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Activation, Array, Elementwise
from fastseq.backends.devices import array_module
from fastseq.backends.tape import each_step
from fastseq.layers.base import Layer
from fastseq.layers.helpers import Like, as_rows, copied
from fastseq.layers.sequences import Sequences

ACTIVATIONS: tuple[Activation, ...] = get_args(Activation)  # those that can be fused into a matmul


def sigmoid(x: ArrayLike) -> Array:
    """1 / (1 + exp(-x)), without overflow."""
    x = checks.floats("x", x)
    return backend_for(x).sigmoid(x.reshape(-1)).reshape(x.shape)[()]


def relu(x: ArrayLike) -> Array:
    """max(0, x)"""
    x = checks.reals("x", x)
    return array_module(x).maximum(0, x)


def softmax(x: ArrayLike) -> Array:
    """exp(x) over its sum along the last axis."""
    x = checks.floats("x", x)
    if x.ndim == 0:
        raise ValueError("x is a single number, but the softmax needs an axis of logits")
    return backend_for(x).softmax(as_rows(x)).reshape(x.shape) if x.shape[-1] else x.copy()


def softmax_gradient(out: Array, dout: Array) -> Array:
    return out * (dout - (out * dout).sum(axis=-1, keepdims=True))


class ElementwiseLayer(Layer):
    """A function of each element, on any shape."""

    uses_cache = True
    replayable = True
    function: Elementwise

    def forward(self, x: ArrayLike, *, seq: Sequences | None = None) -> Array:
        """Any shape -> the same"""
        x = checks.floats("x", x)
        self.save_for_backward(x)
        flat = (x if x.flags.c_contiguous else copied(x)).reshape(-1)
        return backend_for(x).activate(flat, self.function).reshape(x.shape)

    def backward(self, dout: ArrayLike) -> Array:
        x = self.saved_for_backward()
        dout = checks.floats("dout", dout, x.shape, x)
        return backend_for(x).activate_backward(x.reshape(-1), dout.reshape(-1), self.function).reshape(x.shape)


class ReLU(ElementwiseLayer):
    """max(0, x)"""

    function = "relu"


class GELU(ElementwiseLayer):
    """x times the standard normal CDF of x: by erf, or if `approximate` by tanh, as in GPT-2."""

    def __init__(self, approximate: bool = False) -> None:
        self.function = "gelu_tanh" if checks.flag("approximate", approximate) else "gelu"


class SiLU(ElementwiseLayer):
    """x sigmoid(x), which is also called swish."""

    function = "swish"


class Tanh(ElementwiseLayer):
    """tanh(x)"""

    function = "tanh"


def activation_layer(name: str) -> ElementwiseLayer:
    """The layer for "relu", "gelu", "gelu_tanh" or "swish"."""
    name = checks.choice("activation", name, ACTIVATIONS)
    return ReLU() if name == "relu" else SiLU() if name == "swish" else GELU(name == "gelu_tanh")


class Scale(Layer):
    """x times a constant `factor`."""

    replayable = True

    def __init__(self, factor: float) -> None:
        self.factor = checks.number("factor", factor)

    def forward(self, x: ArrayLike) -> Array:
        """Any shape -> the same: factor * x"""
        x = checks.floats("x", x)
        self.save_for_backward(Like.of(x))
        return each_step(self._scaled, x)

    def backward(self, dout: ArrayLike) -> Array:
        return self._scaled(self.saved_for_backward().checked("dout", dout))

    def _scaled(self, x: Array) -> Array:
        out = copied(x)
        backend_for(x).scale(out.reshape(1, -1), checks.number("factor", self.factor))
        return out


class Sigmoid(Layer):
    """`sigmoid`, on any shape. `out` is the last result, of which the caller got a copy."""

    uses_cache = True
    out: Array | None = None

    def forward(self, x: ArrayLike, *, seq: Sequences | None = None) -> Array:
        """Any shape -> the same: 1 / (1 + exp(-x))"""
        x = checks.floats("x", x)
        out = self.out = backend_for(x).sigmoid(x.ravel()).reshape(x.shape)
        self.save_for_backward(out)
        return out.copy()

    def backward(self, dout: ArrayLike) -> Array:
        out = self.saved_for_backward()
        return checks.floats("dout", dout, out.shape, out) * (1 - out) * out


class Softmax(Layer):
    """`softmax`, over the last axis. `out` is the last result, of which the caller got a copy."""

    uses_cache = True
    out: Array | None = None

    def forward(self, x: ArrayLike, *, seq: Sequences | None = None) -> Array:
        """(..., V) -> the same: exp(x) over its sum"""
        out = self.out = softmax(x)
        self.save_for_backward(out)
        return out.copy()

    def backward(self, dout: ArrayLike) -> Array:
        out = self.saved_for_backward()
        return softmax_gradient(out, checks.floats("dout", dout, out.shape, out))
