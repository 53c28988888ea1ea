"""Functions of one number, each with its slope."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastseq.backends.contract import Activation, Array, Elementwise
from fastseq.backends.devices import array_module, on_device_of, to_cpu

_erf = np.frompyfunc(math.erf, 1, 1)  # NumPy has none
SATURATED = 1000  # this far from zero, each share below is exactly 0 or 1, even in float64


class Tangent(NamedTuple):
    """A function's value and slope at each x."""

    value: Array
    slope: Array


def sigmoid(x: Array) -> Array:
    xp = array_module(x)
    small = xp.exp(-abs(x))  # never overflows
    return xp.where(x > 0, 1, small) / (1 + small)


def _x_times(share_of: Callable[[Array], Tangent], x: Array) -> Tangent:
    """x times a share from 0 to 1. The bounds change no result, but keep out overflow and infinity times zero."""
    xp = array_module(x)
    floored = xp.maximum(x, -SATURATED)
    bounded = xp.minimum(floored, SATURATED)
    share = share_of(bounded)
    return Tangent(floored * share.value, share.value + bounded * share.slope)


def _normal_share(x: Array) -> Tangent:
    erf = on_device_of(x, _erf(to_cpu(x) / math.sqrt(2)).astype(x.dtype))
    return Tangent((1 + erf) / 2, array_module(x).exp(-x * x / 2) / math.sqrt(2 * math.pi))


def _tanh_share(x: Array) -> Tangent:
    factor = math.sqrt(2 / math.pi)
    cubic = 0.044715
    tanh = array_module(x).tanh(factor * (x + cubic * x**3))
    return Tangent((1 + tanh) / 2, (1 - tanh * tanh) / 2 * factor * (1 + 3 * cubic * x * x))


def _sigmoid_share(x: Array) -> Tangent:
    share = sigmoid(x)
    return Tangent(share, share * sigmoid(-x))


def relu(x: Array) -> Tangent:
    return Tangent(array_module(x).maximum(x, 0), (x > 0).astype(x.dtype))


def gelu(x: Array) -> Tangent:
    return _x_times(_normal_share, x)


def gelu_tanh(x: Array) -> Tangent:
    return _x_times(_tanh_share, x)


def swish(x: Array) -> Tangent:
    return _x_times(_sigmoid_share, x)


def tanh(x: Array) -> Tangent:
    y = array_module(x).tanh(x)
    return Tangent(y, 1 - y * y)


FUNCTIONS: dict[Elementwise, Callable[[Array], Tangent]] = {
    "relu": relu,
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "swish": swish,
    "tanh": tanh,
}


def activate(x: Array, function: Elementwise) -> Array:
    return FUNCTIONS[function](x).value


def activate_backward(x: Array, dy: Array, function: Elementwise) -> Array:
    return dy * FUNCTIONS[function](x).slope


def gate(x: Array, activation: Activation) -> Array:
    F = x.shape[1] // 2
    return FUNCTIONS[activation](x[:, :F]).value * x[:, F:]


def gate_backward(x: Array, dy: Array, activation: Activation) -> Array:
    F = x.shape[1] // 2
    opening = FUNCTIONS[activation](x[:, :F])
    return array_module(x).hstack([dy * opening.slope * x[:, F:], dy * opening.value])
