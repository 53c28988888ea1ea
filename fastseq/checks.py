"""Argument checks, made once, above the backends. Each error names the argument."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module, device_of, is_array

# A number is a required length; a letter stands for any.
Shape = Sequence[int | str]


def shape(name: str, x: Array, wanted: Shape) -> None:
    if x.shape == wanted:
        return
    if x.ndim != len(wanted) or any(w != n for n, w in zip(x.shape, wanted, strict=True) if not isinstance(w, str)):
        spelled = str(tuple(wanted)).replace("'", "")
        raise ValueError(f"{name} has shape {x.shape}, but {spelled} is needed")


def same_device(name: str, x: Array, like: Array) -> None:
    if type(x) is np.ndarray and type(like) is np.ndarray:
        return
    if device_of(x) != device_of(like):
        raise ValueError(
            f"{name} is on {device_of(x)}, but the other arrays are on {device_of(like)}; move them to one device"
        )


def weight(name: str, x: Any, wanted: Shape | None = None, like: Array | None = None) -> None:
    """An array that is kept, or changed in place, and so cannot be converted."""
    if not is_array(x):
        raise TypeError(f"{name} must be an array, not {type(x).__name__}")
    if x.dtype.kind != "f":
        raise TypeError(f"{name} must hold floats, not {x.dtype}; use .astype(np.float32)")
    if wanted is not None:
        shape(name, x, wanted)
    if like is not None:
        same_device(name, x, like)


def target(name: str, x: Any, wanted: Shape | None = None, like: Array | None = None) -> None:
    """An array that is about to be written."""
    weight(name, x, wanted, like)
    if isinstance(x, np.ndarray) and not x.flags.writeable:
        raise ValueError(f"{name} is read-only, but has to be changed in place")


def array(name: str, value: Any) -> Array:
    if type(value) is np.ndarray or (is_array(value) and not isinstance(value, np.ndarray)):
        return value
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise TypeError(f"{name} cannot be made into an array: {error}") from None


def floats(name: str, value: Any, wanted: Shape | None = None, like: Array | None = None) -> Array:
    """Converts to the float type of `like`. With none, floats keep their type and integers become float64."""
    x = array(name, value)
    if x.dtype.kind not in "fiub":
        raise TypeError(f"{name} must hold real numbers, not {x.dtype}")
    if wanted is not None:
        shape(name, x, wanted)
    if like is None:
        return x.astype(x.dtype.type if x.dtype.kind == "f" else np.float64, copy=False)
    same_device(name, x, like)
    return x.astype(like.dtype.type, copy=False)


def integers(name: str, value: Any, wanted: Shape | None = None) -> Array:
    x = array(name, value)
    if x.dtype.kind not in "iu" and x.size:
        raise TypeError(f"{name} must hold integers, not {x.dtype}")
    if wanted is not None:
        shape(name, x, wanted)
    return x


def outlier(x: Array, low: int, end: int) -> int | None:
    """A value of x outside low <= value < end, if there is one."""
    if x.size == 0:
        return None
    return next((value for value in (int(x.min()), int(x.max())) if not low <= value < end), None)


def index_copy(name: str, x: Array, like: Array) -> Array:
    """A flat int64 copy on the device of `like`. Ids and labels may come from the host."""
    if not isinstance(x, np.ndarray):
        same_device(name, x, like)
    return array_module(like).array(x, dtype=np.int64, order="C").reshape(-1)


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, below_high: bool = False) -> float:
    """A finite real number from low to high."""
    if is_array(value) and value.size == 1:
        value = value.item()
    if not isinstance(value, int | float | Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    result = float(value)
    if not math.isfinite(result):
        raise ValueError(f"{name} must be finite, not {value}")
    if result < low:
        raise ValueError(f"{name} must be at least {low}, not {value}")
    if result > high or (below_high and result == high):
        raise ValueError(f"{name} must be {'below' if below_high else 'at most'} {high}, not {value}")
    return result


def whole_number(name: str, value: Any, low: float = -math.inf) -> int:
    if not isinstance(value, int | Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if int(value) < low:
        raise ValueError(f"{name} must be at least {low}, not {value}")
    return int(value)
