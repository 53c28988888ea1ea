import math
from collections.abc import Sequence

import numpy as np

from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module


def add_scaled(y: Array, x: Array, factor: float) -> None:
    y += factor * x


def scale(x: Array, factor: float) -> None:
    x *= factor


def _norm(x: Array) -> float:
    largest = float(abs(x).max()) if x.size else 0.0
    if largest == 0 or not math.isfinite(largest):
        return largest
    return largest * math.sqrt(float(((x / largest) ** 2).sum(dtype=float)))


def norms(arrays: Sequence[Array]) -> Array:
    return np.array([_norm(x) for x in arrays])


def adam_step(
    param: Array,
    grad: Array,
    m: Array,
    v: Array,
    rate: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    kept: float = 1.0,
) -> None:
    m += (1 - beta1) * (grad - m)
    v += (1 - beta2) * (grad * grad - v)
    param *= kept
    param -= rate * m / (array_module(v).sqrt(v) + epsilon)


def momentum_step(
    param: Array, grad: Array, v: Array, rate: float, momentum: float, v_gain: float, grad_gain: float
) -> None:
    v[...] = momentum * v - rate * grad
    param += v_gain * v + grad_gain * grad


def rms_step(param: Array, grad: Array, h: Array, rate: float, decay: float, gain: float, epsilon: float) -> None:
    h[...] = decay * h + gain * grad * grad
    param -= rate * grad / (array_module(h).sqrt(h) + epsilon)
