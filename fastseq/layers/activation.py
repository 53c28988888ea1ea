"""Activations, as functions and as layers."""

from typing import get_args

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Activation, Array, Elementwise
from fastseq.backends.devices import array_module
from fastseq.layers.base import Layer, Like, as_rows
from fastseq.layers.protocol.calling import fusable
from fastseq.layers.sequences import Sequences

ACTIVATIONS: tuple[Activation, ...] = get_args(Activation)  # those that a product can apply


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
        raise ValueError("x is a single number, but the softmax needs an axis of scores")
    return backend_for(x).softmax(as_rows(x)).reshape(x.shape) if x.shape[-1] else x.copy()


def softmax_gradient(out: Array, dout: Array) -> Array:
    return out * (dout - (out * dout).sum(axis=-1, keepdims=True))


class ElementwiseLayer(Layer):
    """A function of each element, on any shape."""

    uses_cache = True
    _function: Elementwise

    def __init__(self) -> None:
        super().__init__()

    @fusable
    def forward(self, x: ArrayLike, *, seq: Sequences | None = None) -> Array:
        """Any shape -> the same"""
        x = checks.floats("x", x)
        self._keep(x)
        return backend_for(x).activate(x.reshape(-1), self._function).reshape(x.shape)

    @fusable
    def backward(self, dout: ArrayLike) -> Array:
        x = self._recall()
        dout = checks.floats("dout", dout, x.shape, x)
        return backend_for(x).activate_backward(x.reshape(-1), dout.reshape(-1), self._function).reshape(x.shape)


class ReLU(ElementwiseLayer):
    """max(0, x)"""

    _function = "relu"


class GELU(ElementwiseLayer):
    """x times the chance that a standard normal lies below x: by erf, or if `approximate` by tanh, as in GPT-2."""

    def __init__(self, approximate: bool = False) -> None:
        super().__init__()
        self._function = "gelu_tanh" if checks.flag("approximate", approximate) else "gelu"


class SiLU(ElementwiseLayer):
    """x sigmoid(x), which is also called swish."""

    _function = "swish"


class Tanh(ElementwiseLayer):
    """tanh(x)"""

    _function = "tanh"


def activation_layer(name: str) -> ElementwiseLayer:
    """The layer for "relu", "gelu", "gelu_tanh" or "swish"."""
    name = checks.choice("activation", name, ACTIVATIONS)
    return ReLU() if name == "relu" else SiLU() if name == "swish" else GELU(name == "gelu_tanh")


class Scale(Layer):
    """x times a constant `factor`."""

    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = checks.number("factor", factor)

    def forward(self, x: ArrayLike) -> Array:
        """Any shape -> the same: factor * x"""
        x = checks.floats("x", x)
        self._keep(Like.of(x))
        return self._scaled(x)

    def _scaled(self, x: Array) -> Array:
        backend = backend_for(x)
        out = backend.empty((1, x.size), x)
        out.fill(0)
        backend.add_scaled(out, x.reshape(1, -1), checks.number("factor", self.factor))
        return out.reshape(x.shape)

    def backward(self, dout: ArrayLike) -> Array:
        return self._scaled(self._recall().checked("dout", dout))


class OutputKeepingLayer(Layer):
    """An activation whose gradient follows from its result. `out` is the last one; the caller got a copy."""

    uses_cache = True
    out: Array | None = None

    def __init__(self) -> None:
        super().__init__()

    def _give(self, out: Array) -> Array:
        self.out = out
        self._keep(out)
        return out.copy()


class Sigmoid(OutputKeepingLayer):
    """`sigmoid`, on any shape."""

    def forward(self, x: ArrayLike, *, seq: Sequences | None = None) -> Array:
        """Any shape -> the same: 1 / (1 + exp(-x))"""
        x = checks.floats("x", x)
        return self._give(backend_for(x).sigmoid(x.ravel()).reshape(x.shape))

    def backward(self, dout: ArrayLike) -> Array:
        out = self._recall()
        return checks.floats("dout", dout, out.shape, out) * (1 - out) * out


class Softmax(OutputKeepingLayer):
    """`softmax`, over the last axis."""

    def forward(self, x: ArrayLike, *, seq: Sequences | None = None) -> Array:
        """(..., V) -> the same: exp(x) over its sum"""
        return self._give(softmax(x))

    def backward(self, dout: ArrayLike) -> Array:
        out = self._recall()
        return softmax_gradient(out, checks.floats("dout", dout, out.shape, out))
