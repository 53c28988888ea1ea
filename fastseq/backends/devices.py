"""Tells host arrays from device arrays, and moves them. Only `to_gpu` imports CuPy."""

import sys
from typing import Any

import numpy as np


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or ("cupy" in sys.modules and isinstance(value, sys.modules["cupy"].ndarray))


def device_of(x: Any) -> str:
    return "cpu" if isinstance(x, np.ndarray) else f"cuda:{x.device.id}"


def array_module(x: Any) -> Any:
    """NumPy or CuPy, whichever made x."""
    return np if isinstance(x, np.ndarray) else sys.modules["cupy"]


def address_of(x: Any) -> int:
    return int(x.ctypes.data if isinstance(x, np.ndarray) else x.data.ptr)


def on_device_of(like: Any, x: Any) -> Any:
    return array_module(like).asarray(x)


def to_cpu(x: Any) -> Any:
    """x as a NumPy array; x itself if it is one."""
    if isinstance(x, np.ndarray):
        return x
    return x.get() if is_array(x) else np.asarray(x)


def to_gpu(x: Any) -> Any:
    """x as a CuPy array; x itself if it is one."""
    try:
        import cupy
    except ImportError as error:
        raise ImportError("to_gpu needs CuPy, in the build that matches your CUDA version") from error
    return cupy.asarray(x)
