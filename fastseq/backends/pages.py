"""Allocates large arrays in their own memory pages."""

import math
import mmap
from contextlib import suppress
from typing import Any, Literal

import numpy as np

from fastseq.backends.contract import Array

HUGE_PAGE = 2 << 20
SMALLEST_MAPPED = 1 << 20  # bytes


def paged_zeros(shape: tuple[int, ...], dtype: Any, order: Literal["C", "F"] = "C") -> Array:
    """Returns zeros that take no memory until written and release it all when freed.

    They use huge pages where possible, which are read up to a fifth faster.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < SMALLEST_MAPPED:
        return np.zeros(shape, dtype, order)
    try:
        memory = mmap.mmap(-1, size + HUGE_PAGE, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError):
        raise MemoryError(f"cannot allocate {size:,} bytes for an array of shape {shape}") from None
    start = -np.frombuffer(memory, np.uint8).ctypes.data % HUGE_PAGE
    with suppress(AttributeError, OSError):  # only Linux has huge pages
        memory.madvise(mmap.MADV_HUGEPAGE, start, size)
    return np.ndarray(shape, dtype, memory, start, order=order)
