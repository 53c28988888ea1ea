"""Launches every kernel, and checks its arguments, since CuPy does not check those of a raw kernel.

A kernel whose first parameter is `count` runs over that many elements. One that begins with `rows` and a width gets a
block for each row. None is passed as a null pointer.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import cupy
import numpy as np

from fastseq.backends.contract import Array, DropoutMask
from fastseq.backends.cuda.signatures import OPTIONS, signatures, source

WARP, MOST_THREADS, MOST_BLOCKS = 32, 256, 16384
WORK_PER_THREAD = 4
NULL = np.uint64(0)


def _pointer(dtype: np.dtype[Any], x: Array | None) -> tuple[Any, ...]:
    if x is None:
        return (NULL,)
    if not isinstance(x, cupy.ndarray) or x.dtype != dtype or not x.flags.c_contiguous:
        raise TypeError(f"a C-ordered device array of {dtype} is needed")
    return (x,)


def _strided(dtype: np.dtype[Any], x: Array | None) -> tuple[Any, ...]:
    if x is None:
        return (NULL,) * 5
    if not isinstance(x, cupy.ndarray) or x.dtype != dtype or x.ndim != 4:
        raise TypeError(f"a device array of {dtype} with four axes is needed")
    return x, *(np.int64(stride // dtype.itemsize) for stride in x.strides)


def _dropout(mask: DropoutMask | None) -> tuple[Any, ...]:
    key, threshold, scale = mask or (0, 0, 1)
    return np.uint64(key), np.uint32(threshold), np.float32(scale)


# Converts an argument for each kind of kernel parameter. An unconverted Python number would arrive as 64 bits.
CONVERTERS: dict[str, Callable[[Any], tuple[Any, ...]]] = {
    "i64": lambda value: (np.int64(value),),
    "int": lambda value: (np.int32(value),),
    "float": lambda value: (np.float32(value),),
    "float*": partial(_pointer, np.dtype(np.float32)),
    "double*": partial(_pointer, np.dtype(np.float64)),
    "i64*": partial(_pointer, np.dtype(np.int64)),
    "HEADS": partial(_strided, np.dtype(np.float32)),
    "MASK": partial(_strided, np.dtype(bool)),
    "DROPOUT": _dropout,
}


@cache
def _module() -> tuple[Any, dict[str, list[tuple[str, str]]]]:
    """CuPy compiles the module at the first launch, and caches the result on disk."""
    return cupy.RawModule(code=source(), options=OPTIONS), signatures(source())


@cache
def _kernel(name: str) -> tuple[Any, list[tuple[str, str]]]:
    module, declared = _module()
    return module.get_function(name), declared[name]


def launch(name: str, *arguments: Any) -> None:
    kernel, parameters = _kernel(name)
    if len(arguments) != len(parameters):
        raise TypeError(f"the kernel {name} takes {len(parameters)} arguments, not {len(arguments)}")
    converted: list[Any] = []
    for (kind, parameter), argument in zip(parameters, arguments, strict=True):
        try:
            converted += CONVERTERS[kind](argument)
        except TypeError as error:
            raise TypeError(f"{parameter} of the kernel {name}: {error}") from None
    if parameters[0][1] == "count":
        blocks, threads = -(-arguments[0] // (MOST_THREADS * WORK_PER_THREAD)), MOST_THREADS
    else:
        blocks, threads = arguments[0], min(max(arguments[1] // (WORK_PER_THREAD * WARP), 1) * WARP, MOST_THREADS)
    if blocks:  # an empty grid would still run one block
        kernel((min(blocks, MOST_BLOCKS),), (threads,), tuple(converted))
