"""Allocates results, and brings arrays into a layout that the kernels can address."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TypeVar

import numpy as np

from fastseq.backends.contract import Array
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.tape import each_step

Target = TypeVar("Target", Array, Array | None)  # None is a gradient that is not wanted
FLOAT32 = np.dtype(np.float32)
SMALLEST_RECYCLED = 4096  # floats; NumPy's allocator reuses anything smaller by itself


def new(*shape: int) -> Array:
    size = math.prod(shape)
    if size < SMALLEST_RECYCLED:
        return np.empty(shape, FLOAT32)
    return np.ndarray(shape, FLOAT32, kernels.Block(4 * size))


def empty(shape: tuple[int, ...], like: Array) -> Array:
    return new(*shape)


def copied(x: Array) -> Array:
    result = new(*x.shape)
    each_step(result.__setitem__, ..., x)
    return result


def is_dense(x: Array) -> bool:
    return x.dtype == FLOAT32 and (flags := x.flags).c_contiguous and flags.aligned


def has_rows(x: Array) -> bool:
    """Returns whether the last axis is contiguous. The others may have any stride."""
    return x.dtype == FLOAT32 and x.flags.aligned and (x.strides[-1] == 4 or x.shape[-1] <= 1)


def is_matrix(x: Array) -> bool:
    """The matmul kernel also accepts contiguous columns, as in a transposed or tied weight."""
    return has_rows(x) or has_rows(x.T)


# Nearly every array is C-ordered, aligned and writeable, and `carray` says so in a third of the time of the full test.


def dense(x: Array) -> Array:
    return x if (x.dtype is FLOAT32 and x.flags.carray) or is_dense(x) else copied(x)


def rows(x: Array) -> Array:
    return x if (x.dtype is FLOAT32 and x.flags.carray) or has_rows(x) else copied(x)


def matrix(x: Array) -> Array:
    return x if (x.dtype is FLOAT32 and x.flags.carray) or is_matrix(x) else copied(x)


def overwriting(target: Target, addressable: Callable[[Array], bool] = has_rows) -> AbstractContextManager[Target]:
    """Provides the target if a kernel can write to it, or else a temporary array that is copied to it afterwards."""
    return nullcontext(target) if target is None or addressable(target) else _temporary_for(target)


@contextmanager
def _temporary_for(target: Array) -> Iterator[Array]:
    temporary = new(*target.shape)
    yield temporary
    target[...] = temporary
