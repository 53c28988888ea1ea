import math
from collections.abc import Callable, Sequence

import numpy as np

from fastseq.backends.contract import Array
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu.arrays import FLOAT32, dense


def in_memory_order(*arrays: Array) -> tuple[Array, ...]:
    """Transposes all the arrays if that makes the first one C-ordered, as for a tied weight."""
    return arrays if arrays[0].flags.c_contiguous or not arrays[0].flags.f_contiguous else tuple(x.T for x in arrays)


def flat(x: Array) -> Array:
    return np.asarray(x).ravel()  # np.matrix would stay 2-D


def update_flat(
    kernel: Callable[..., None], targets: tuple[Array, ...], sources: tuple[Array, ...], *numbers: float
) -> None:
    """Runs kernel(*targets, *sources, *numbers) on flat views, or on flat copies that are then written back."""
    arrays = *targets, *sources
    if all([type(x) is np.ndarray and x.dtype is FLOAT32 and x.flags.carray for x in arrays]):  # as nearly all are
        kernel(*[x.ravel() for x in arrays], *numbers)
        return
    arrays = in_memory_order(*arrays)
    addressable = [dense(x) for x in arrays]
    kernel(*(flat(x) for x in addressable), *numbers)
    for target, result in zip(arrays[: len(targets)], addressable, strict=False):
        if result is not target:
            target[...] = result


def add_scaled(y: Array, x: Array, factor: float) -> None:
    update_flat(kernels.add_scaled, (y,), (x,), factor)


def scale(x: Array, factor: float) -> None:
    if abs(factor) < 1e-30:  # in two steps, since float32 would flush the factor to zero
        root = math.sqrt(abs(factor))
        update_flat(kernels.scale, (x,), (), root)
        factor = math.copysign(root, factor)
    update_flat(kernels.scale, (x,), (), factor)


def norms(arrays: Sequence[Array]) -> Array:
    return np.sqrt([kernels.sum_squares(flat(dense(*in_memory_order(x)))) for x in arrays])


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
    update_flat(kernels.adam_step, (param, m, v), (grad,), rate, beta1, beta2, epsilon, kept)


def momentum_step(
    param: Array, grad: Array, v: Array, rate: float, momentum: float, v_gain: float, grad_gain: float
) -> None:
    update_flat(kernels.momentum_step, (param, v), (grad,), rate, momentum, v_gain, grad_gain)


def rms_step(param: Array, grad: Array, h: Array, rate: float, decay: float, gain: float, epsilon: float) -> None:
    update_flat(kernels.rms_step, (param, h), (grad,), rate, decay, gain, epsilon)
