"""Tells host arrays from device arrays, and moves them. CuPy is imported only when a GPU is asked for."""

import sys
from typing import Any

import numpy as np

from fastseq.backends.compressed import CompressedWeight
from fastseq.backends.faults import fetch
from fastseq.extras import require

ON_HOST = np.ndarray, CompressedWeight


def on_gpu(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or on_gpu(value)


def device_of(x: Any) -> str:
    return "cpu" if isinstance(x, ON_HOST) else f"cuda:{x.device.id}"


def array_module(x: Any) -> Any:
    """NumPy or CuPy, whichever made x."""
    return np if isinstance(x, ON_HOST) else sys.modules["cupy"]


def address_of(x: Any) -> int:
    return int(x.ctypes.data if isinstance(x, np.ndarray) else x.data.ptr)


def memory_of(x: Any) -> Any:
    """The array that a view is of."""
    return x.base if isinstance(getattr(x, "base", None), np.ndarray) else x


def on_device_of(like: Any, x: Any) -> Any:
    return to_cpu(x) if isinstance(like, ON_HOST) else sys.modules["cupy"].asarray(x)


def usable_cupy() -> Any:
    cupy = require("cupy")
    try:
        if cupy.cuda.runtime.getDeviceCount():
            return cupy
        cause = "it finds none"
    except RuntimeError as error:
        cause = str(error)
    raise OSError(f"a GPU was asked for, but CuPy cannot use one (is there an NVIDIA card, with its driver?): {cause}")


def report_bad_ids(like: Any) -> None:
    """If ids were checked on this array's GPU since the last wait, waits, and raises for a bad one."""
    if not isinstance(like, ON_HOST):
        fetch([], like.device.id)


def fetched(*values: Any) -> list[Any]:
    """Some small results, on the host. Those on a GPU come as float64 in one wait, which also reports bad ids."""
    if not (away := [x for x in values if on_gpu(x)]):
        return list(values)
    arrived = iter(fetch(away, away[0].device.id))
    return [next(arrived) if on_gpu(x) else x for x in values]


def to_cpu(x: Any) -> Any:
    """x as a NumPy array; x itself if it is one."""
    if isinstance(x, np.ndarray):
        return x
    if not on_gpu(x):
        return np.asarray(x)
    report_bad_ids(x)
    return x.get(order="A")
