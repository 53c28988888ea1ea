"""Tells host arrays from device arrays without importing CuPy."""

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


def to_host(x: Any) -> Any:
    return x if isinstance(x, np.ndarray) else x.get()
