import math
from collections.abc import Sequence

import numpy as np

from fastseq.backends.contract import Activation, Array, Saved
from fastseq.backends.devices import array_module, on_device_of, to_cpu
from fastseq.backends.reference.activation import sigmoid
from fastseq.backends.reference.affine import affine_backward, affine_forward

_erf = np.frompyfunc(math.erf, 1, 1)  # NumPy has none


def gate(x: Array, activation: Activation) -> tuple[Array, Array]:
    """Each activation is x times a gate from 0 to 1. -> the gate, and its slope"""
    xp = array_module(x)
    if activation == "relu":
        return (x > 0).astype(x.dtype), xp.zeros_like(x)
    if activation == "gelu":
        erf = on_device_of(x, _erf(to_cpu(x) / math.sqrt(2)).astype(x.dtype))
        return (1 + erf) / 2, xp.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    if activation == "swish":
        return sigmoid(x), sigmoid(x) * sigmoid(-x)
    factor, cubic = math.sqrt(2 / math.pi), 0.044715
    tanh = xp.tanh(factor * (x + cubic * x**3))
    return (1 + tanh) / 2, (1 - tanh * tanh) / 2 * factor * (1 + 3 * cubic * x * x)


def activated_affine(x: Array, W: Array, b: Array, activation: Activation) -> tuple[Array, Array]:
    inner = affine_forward(x, W, b)
    share, slope = gate(inner, activation)
    return inner * share, share + inner * slope


def feed_forward(x: Array, weights: Sequence[Array], activation: Activation) -> tuple[Array, Saved]:
    W1, b1, W2, b2 = weights
    hidden, slopes = activated_affine(x, W1, b1, activation)
    return affine_forward(hidden, W2, b2), (x, W1, W2, hidden, slopes)


def feed_forward_backward(saved: Saved, dy: Array, dweights: Sequence[Array]) -> Array:
    (x, W1, W2, hidden, slopes), (dW1, db1, dW2, db2) = saved, dweights
    return affine_backward(x, W1, affine_backward(hidden, W2, dy, dW2, db2) * slopes, dW1, db1)
