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
    """Return the logistic sigmoid of each element, without overflow.

    ::

        y = 1 / (1 + exp(-x))

    Parameters
    ----------
    x : array of any shape

    Returns
    -------
    array of the same shape
    """
    x = checks.floats("x", x)
    return backend_for(x).sigmoid(x.reshape(-1)).reshape(x.shape)[()]


def relu(x: ArrayLike) -> Array:
    """Return ``max(0, x)`` for each element.

    Parameters
    ----------
    x : array of any shape

    Returns
    -------
    array of the same shape
    """
    x = checks.reals("x", x)
    return array_module(x).maximum(0, x)


def softmax(x: ArrayLike) -> Array:
    """Return the softmax over the last axis, without overflow.

    ::

        y = exp(x) / sum(exp(x))

    Parameters
    ----------
    x : array of shape (..., V)
        The logits.

    Returns
    -------
    array of shape (..., V)
        Probabilities that sum to 1 along the last axis.

    Examples
    --------
    >>> fastseq.softmax(np.array([0.0, 1.0, 2.0])).round(2)
    array([0.09, 0.24, 0.67])
    """
    x = checks.floats("x", x)
    if x.ndim == 0:
        raise ValueError("x is a single number, but the softmax needs an axis of logits")
    return backend_for(x).softmax(as_rows(x)).reshape(x.shape) if x.shape[-1] else x.copy()


def softmax_gradient(out: Array, dout: Array) -> Array:
    return out * (dout - (out * dout).sum(axis=-1, keepdims=True))


class ElementwiseLayer(Layer):
    """The base class of activations that apply a function to each element."""

    uses_cache = True
    replayable = True
    tokenwise = True
    function: Elementwise

    def forward(self, x: ArrayLike, *, seq: Sequences | None = None) -> Array:
        """Apply the activation to each element of `x`, which may have any shape. `seq` has no effect."""
        x = checks.floats("x", x)
        self.save_for_backward(x)
        flat = (x if x.flags.c_contiguous else copied(x)).reshape(-1)
        return backend_for(x).activate(flat, self.function).reshape(x.shape)

    def backward(self, dout: ArrayLike) -> Array:
        """Return the gradient of `x`, given `dout` of the same shape."""
        x = self.saved_for_backward()
        dout = checks.floats("dout", dout, x.shape, x)
        return backend_for(x).activate_backward(x.reshape(-1), dout.reshape(-1), self.function).reshape(x.shape)


class ReLU(ElementwiseLayer):
    """The rectified linear unit.

    ::

        y = max(0, x)
    """

    function = "relu"


class GELU(ElementwiseLayer):
    """The Gaussian error linear unit.

    It multiplies `x` by the standard normal distribution function of `x`::

        y = x * (1 + erf(x / sqrt(2))) / 2

    Parameters
    ----------
    approximate : bool, default False
        If True, use the tanh approximation, as GPT-2 does::

            y = x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3))) / 2
    """

    def __init__(self, approximate: bool = False) -> None:
        self.function = "gelu_tanh" if checks.flag("approximate", approximate) else "gelu"


class SiLU(ElementwiseLayer):
    """The sigmoid linear unit, which is also called swish.

    ::

        y = x * sigmoid(x)
    """

    function = "swish"


class Tanh(ElementwiseLayer):
    """The hyperbolic tangent.

    ::

        y = tanh(x)
    """

    function = "tanh"


def activation_layer(name: str) -> ElementwiseLayer:
    """Return the layer for "relu", "gelu", "gelu_tanh" or "swish"."""
    name = checks.choice("activation", name, ACTIVATIONS)
    return ReLU() if name == "relu" else SiLU() if name == "swish" else GELU(name == "gelu_tanh")


class Scale(Layer):
    """Multiplication by a constant.

    ::

        y = factor * x

    Parameters
    ----------
    factor : float
        The constant. It is not a weight, and does not train.
    """

    replayable = True
    tokenwise = True

    def __init__(self, factor: float) -> None:
        self.factor = checks.number("factor", factor)

    def forward(self, x: ArrayLike) -> Array:
        """Return ``factor * x``, for `x` of any shape."""
        x = checks.floats("x", x)
        self.save_for_backward(Like.of(x))
        return each_step(self._scaled, x)

    def backward(self, dout: ArrayLike) -> Array:
        """Return the gradient of `x`, given `dout` of the same shape."""
        return self._scaled(self.saved_for_backward().checked("dout", dout))

    def _scaled(self, x: Array) -> Array:
        out = copied(x)
        backend_for(x).scale(out.reshape(1, -1), checks.number("factor", self.factor))
        return out


class Sigmoid(Layer):
    """The logistic sigmoid, as a layer.

    ::

        y = 1 / (1 + exp(-x))

    Attributes
    ----------
    out : array or None
        The last output. `forward` returns a copy of it.

    See Also
    --------
    sigmoid : The same as a function.
    """

    uses_cache = True
    out: Array | None = None

    def forward(self, x: ArrayLike, *, seq: Sequences | None = None) -> Array:
        """Return the sigmoid of each element of `x`, which may have any shape. `seq` has no effect."""
        x = checks.floats("x", x)
        out = self.out = backend_for(x).sigmoid(x.ravel()).reshape(x.shape)
        self.save_for_backward(out)
        return out.copy()

    def backward(self, dout: ArrayLike) -> Array:
        """Return the gradient of `x`, given `dout` of the same shape."""
        out = self.saved_for_backward()
        return checks.floats("dout", dout, out.shape, out) * (1 - out) * out


class Softmax(Layer):
    """The softmax over the last axis, as a layer.

    ::

        y = exp(x) / sum(exp(x))

    Attributes
    ----------
    out : array or None
        The last output. `forward` returns a copy of it.

    See Also
    --------
    softmax : The same as a function.
    SoftmaxWithLoss : The softmax and its cross-entropy loss in one layer.
    """

    uses_cache = True
    out: Array | None = None

    def forward(self, x: ArrayLike, *, seq: Sequences | None = None) -> Array:
        """Return the probabilities (..., V) for the logits `x` (..., V). `seq` has no effect."""
        out = self.out = softmax(x)
        self.save_for_backward(out)
        return out.copy()

    def backward(self, dout: ArrayLike) -> Array:
        """Return the gradient of `x`, given `dout` (..., V)."""
        out = self.saved_for_backward()
        return softmax_gradient(out, checks.floats("dout", dout, out.shape, out))
