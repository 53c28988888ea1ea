"""Activations, as functions and as layers."""

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module
from fastseq.layers.base import Layer, as_rows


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


class ActivationLayer(Layer):
    def __init__(self) -> None:
        super().__init__()

    @property
    def out(self) -> Array | None:
        """The last result. The caller got a copy, and may edit that."""
        return self._saved

    def _output_and_gradient(self, dout: ArrayLike) -> tuple[Array, Array]:
        out = self._recall()
        return out, checks.floats("dout", dout, out.shape, out)


class Sigmoid(ActivationLayer):
    """`sigmoid`, on any shape."""

    def forward(self, x: ArrayLike) -> Array:
        self._saved = checks.array("x", sigmoid(x))
        return self._saved.copy()

    def backward(self, dout: ArrayLike) -> Array:
        out, dout = self._output_and_gradient(dout)
        return dout * (1 - out) * out


class Softmax(ActivationLayer):
    """`softmax`, over the last axis."""

    def forward(self, x: ArrayLike) -> Array:
        self._saved = softmax(x)
        return self._saved.copy()

    def backward(self, dout: ArrayLike) -> Array:
        return softmax_gradient(*self._output_and_gradient(dout))
