"""Allocates results, and brings arrays into the layout that the kernels address."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import cupy
import numpy as np

from fastseq.backends.contract import Array

MaybeArray = TypeVar("MaybeArray", Array, Array | None)


def new(*shape: int) -> Array:
    return cupy.empty(shape, np.float32)


def empty(shape: tuple[int, ...], like: Array) -> Array:
    return new(*shape)


def is_dense(x: Array) -> bool:
    return x.flags.c_contiguous and x.dtype == np.float32


def dense(x: MaybeArray) -> MaybeArray:
    return x if x is None or is_dense(x) else x.astype(np.float32, order="C")


def dense_ids(ids: Array) -> Array:
    return ids if ids.flags.c_contiguous else ids.copy(order="C")


@contextmanager
def changing(target: Array, addressable: bool | None = None) -> Iterator[Array]:
    """Yields the target if a kernel can write to it, or else a copy that is written back afterwards."""
    if is_dense(target) if addressable is None else addressable:
        yield target
    else:
        yield (copy := dense(target))
        target[...] = copy
