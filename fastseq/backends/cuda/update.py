from collections.abc import Sequence

import cupy
import numpy as np

from fastseq.backends.contract import Array
from fastseq.backends.cuda.arrays import dense, is_dense
from fastseq.backends.cuda.launcher import launch


def _apply(kernel: str, changed: Sequence[Array], read: Sequence[Array], *numbers: float) -> None:
    """Goes through all the arrays in the memory order of the first."""
    if not is_dense(changed[0]) and is_dense(changed[0].T):
        changed, read = [x.T for x in changed], [x.T for x in read]
    copies = [dense(x) for x in changed]
    launch(kernel, copies[0].size, *copies, *map(dense, read), *numbers)
    for x, copy in zip(changed, copies, strict=True):
        if copy is not x:
            x[...] = copy


def add_scaled(y: Array, x: Array, factor: float) -> None:
    _apply("add_scaled", [y], [x], factor)


def scale(x: Array, factor: float) -> None:
    _apply("scale", [x], [], factor)


def norms(arrays: Sequence[Array]) -> Array:
    sums = cupy.zeros(len(arrays), np.float64)
    for slot, x in enumerate(arrays):
        launch("sum_squares", x.size, x.T if x.flags.f_contiguous else dense(x), sums, slot)
    return cupy.sqrt(sums)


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
    _apply("adam_step", [param, m, v], [grad], rate, 1 - beta1, 1 - beta2, epsilon, kept)


def momentum_step(
    param: Array, grad: Array, v: Array, rate: float, momentum: float, v_gain: float, grad_gain: float
) -> None:
    _apply("momentum_step", [param, v], [grad], rate, momentum, v_gain, grad_gain)


def rms_step(param: Array, grad: Array, h: Array, rate: float, decay: float, gain: float, epsilon: float) -> None:
    _apply("rms_step", [param, h], [grad], rate, decay, gain, epsilon)
