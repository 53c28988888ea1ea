"""Elementwise functions, each with its slope (derivative)."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from fastseq.backends.contract import Activation, Array, Elementwise
from fastseq.backends.devices import array_module, on_device_of, to_cpu

_erf = np.frompyfunc(math.erf, 1, 1)  # NumPy has none
SATURATED = 1000  # this far from zero, each factor below is exactly 0 or 1, even in float64


class ValueAndSlope(NamedTuple):
    """A function's value and slope at each x."""

    value: Array
    slope: Array


def sigmoid(x: Array) -> Array:
    xp = array_module(x)
    small = xp.exp(-abs(x))  # never overflows
    return xp.where(x > 0, 1, small) / (1 + small)


def _x_times(factor_of: Callable[[Array], ValueAndSlope], x: Array) -> ValueAndSlope:
    """Returns x times a factor from 0 to 1. Clamping changes no result, but avoids overflow and inf * 0."""
    xp = array_module(x)
    floored = xp.maximum(x, -SATURATED)
    bounded = xp.minimum(floored, SATURATED)
    factor = factor_of(bounded)
    return ValueAndSlope(floored * factor.value, factor.value + bounded * factor.slope)


def _normal_cdf(x: Array) -> ValueAndSlope:
    erf = on_device_of(x, _erf(to_cpu(x) / math.sqrt(2)).astype(x.dtype))
    return ValueAndSlope((1 + erf) / 2, array_module(x).exp(-x * x / 2) / math.sqrt(2 * math.pi))


def _tanh_cdf(x: Array) -> ValueAndSlope:
    gain = math.sqrt(2 / math.pi)
    cubic = 0.044715
    tanh = array_module(x).tanh(gain * (x + cubic * x**3))
    return ValueAndSlope((1 + tanh) / 2, (1 - tanh * tanh) / 2 * gain * (1 + 3 * cubic * x * x))


def _logistic_cdf(x: Array) -> ValueAndSlope:
    factor = sigmoid(x)
    return ValueAndSlope(factor, factor * sigmoid(-x))


def relu(x: Array) -> ValueAndSlope:
    return ValueAndSlope(array_module(x).maximum(x, 0), (x > 0).astype(x.dtype))


def tanh(x: Array) -> ValueAndSlope:
    y = array_module(x).tanh(x)
    return ValueAndSlope(y, 1 - y * y)


FUNCTIONS: dict[Elementwise, Callable[[Array], ValueAndSlope]] = {
    "relu": relu,
    "gelu": partial(_x_times, _normal_cdf),
    "gelu_tanh": partial(_x_times, _tanh_cdf),
    "swish": partial(_x_times, _logistic_cdf),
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
    activated = FUNCTIONS[activation](x[:, :F])
    return array_module(x).hstack([dy * activated.slope * x[:, F:], dy * activated.value])
