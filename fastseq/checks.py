"""Argument checks for layers and models of your own.

The built-in layers use the same checks. Each takes the argument's name first, and puts that name in its error message.
A shape is a tuple in which a number is a required length and a string stands for any length, such as ``("N", 8)``.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Annotated, Any, TypeVar

import numpy as np

from fastseq.backends import cuda_for
from fastseq.backends.compressed import CompressedWeight
from fastseq.backends.contract import Array
from fastseq.backends.devices import ON_HOST, device_of, is_array, on_device_of, to_cpu

__all__ = [
    "array",
    "choice",
    "flag",
    "float_type",
    "floats",
    "host_ids",
    "ids",
    "integers",
    "layer",
    "number",
    "shape",
    "whole_number",
]

# A number is a required length, and a string stands for any length.
Shape = Sequence[int | str]
Option = TypeVar("Option")
Size = Annotated[int, "at least 1"]
Ratio = Annotated[float, "from 0 to below 1"]

_FLOAT32 = np.dtype(np.float32)  # in native byte order
_FLOAT64 = np.dtype(np.float64)
_FEW = 48  # for up to this many values, Python finds the extremes faster than NumPy


def shape(name: str, x: Array, wanted: Shape) -> None:
    """Raise `ValueError` unless an array has the wanted shape.

    Parameters
    ----------
    name : str
        The argument's name, for the error message.
    x : array
    wanted : tuple of int or str
        A number is a required length, and a string stands for any length.

    Examples
    --------
    >>> fastseq.checks.shape("x", np.zeros((2, 3)), ("N", 4))
    Traceback (most recent call last):
        ...
    ValueError: x has shape (2, 3), but (N, 4) is needed
    """
    if (actual := x.shape) == wanted:
        return
    if len(actual) == len(wanted):
        for axis, length in enumerate(wanted):
            if length != actual[axis] and type(length) is not str:
                break
        else:
            return
    spelled = str(tuple(wanted)).replace("'", "")
    raise ValueError(f"{name} has shape {actual}, but {spelled} is needed")


def same_device(name: str, x: Array, like: Array) -> None:
    if type(x) is np.ndarray and type(like) is np.ndarray:
        return
    if device_of(x) != device_of(like):
        raise ValueError(
            f"{name} is on {device_of(x)}, but the other arrays are on {device_of(like)}; move them to one device"
        )


def weight(name: str, x: Any, wanted: Shape | None = None, like: Array | None = None) -> None:
    """Checks a float array that is kept, or changed in place, and so cannot be converted."""
    if type(x) is type(like) is np.ndarray and x.dtype.kind == "f" and x.shape == wanted:
        return
    if not (is_array(x) or isinstance(x, CompressedWeight)):
        raise TypeError(f"{name} must be an array, not {type(x).__name__}")
    if x.dtype.kind != "f":
        raise TypeError(f"{name} must hold floats, not {x.dtype}; use .astype(np.float32)")
    if wanted is not None:
        shape(name, x, wanted)
    if like is not None:
        same_device(name, x, like)


def target(name: str, x: Any, wanted: Shape | None = None, like: Array | None = None) -> None:
    """Checks a float array that is about to be written to."""
    weight(name, x, wanted, like)
    if isinstance(x, CompressedWeight) or (isinstance(x, np.ndarray) and not x.flags.writeable):
        raise ValueError(f"{name} is read-only, but has to be changed in place")


def narrowed(name: str, x: Array, dtype: Any) -> Array:
    """Converts stored weights to a model's float type, and raises if a number would overflow."""
    try:
        with np.errstate(over="raise"):
            return x.astype(dtype, copy=False)
    except FloatingPointError:
        raise ValueError(f"{name} holds a number that is too large for {np.dtype(dtype).name}") from None


def array(name: str, value: Any) -> Array:
    """Return a value as an array, or raise `TypeError` if it cannot be one.

    Parameters
    ----------
    name : str
        The argument's name, for the error message.
    value : array-like

    Returns
    -------
    array
        A NumPy or CuPy array is not copied. Anything else is converted to a NumPy array.
    """
    if type(value) is np.ndarray or (is_array(value) and not isinstance(value, np.ndarray)):
        return value
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        if "inhomogeneous" in str(error):
            raise TypeError(f"{name} has rows of different lengths; pad them to one, as an array needs") from None
        raise TypeError(f"{name} cannot be made into an array: {error}") from None


def reals(name: str, value: Any, wanted: Shape | None = None) -> Array:
    x = array(name, value)
    if x.dtype.kind not in "fiub":
        raise TypeError(f"{name} must hold real numbers, not {x.dtype}")
    if wanted is not None:
        shape(name, x, wanted)
    return x


def floats(name: str, value: Any, wanted: Shape | None = None, like: Array | None = None) -> Array:
    """Return a value as an array of floats, copying it only if its type has to change.

    Parameters
    ----------
    name : str
        The argument's name, for the error message.
    value : array-like
    wanted : tuple of int or str, optional
        The required shape, as for `checks.shape`.
    like : array, optional
        Convert to the float type of this array, which is usually a weight. Without it, floats keep their type, and
        integers and booleans become float64.

    Returns
    -------
    array

    Raises
    ------
    TypeError
        If `value` does not hold real numbers.
    ValueError
        If it has the wrong shape, or is on another device than `like`.
    """
    model = value if like is None else like
    if (
        type(value) is np.ndarray
        and type(model) in ON_HOST
        and ((dtype := model.dtype) is _FLOAT32 or dtype is _FLOAT64)
    ):
        is_ready = value.dtype is dtype
        if is_ready or value.dtype.kind in "fiub":
            if wanted is not None and value.shape != wanted:
                shape(name, value, wanted)
            return value if is_ready else value.astype(dtype, copy=False)
    x = reals(name, value, wanted)
    if like is None:
        return x.astype(x.dtype.type if x.dtype.kind == "f" else np.float64, copy=False)
    same_device(name, x, like)
    return x.astype(like.dtype.type, copy=False)


def integers(name: str, value: Any, wanted: Shape | None = None) -> Array:
    """Return a value as an array of integers, without changing its type.

    Parameters
    ----------
    name : str
        The argument's name, for the error message.
    value : array-like
    wanted : tuple of int or str, optional
        The required shape, as for `checks.shape`.

    Returns
    -------
    array

    Raises
    ------
    TypeError
        If `value` does not hold integers. An empty array of floats is accepted, because an empty list becomes one.
    ValueError
        If it has the wrong shape.
    """
    x = array(name, value)
    if x.dtype.kind not in ("iu" if x.size else "iufb"):  # an empty list comes as floats
        raise TypeError(f"{name} must hold integers, not {x.dtype}")
    if wanted is not None:
        shape(name, x, wanted)
    return x


def extremes(x: Array) -> tuple[int, int]:
    """Returns the least and the greatest of some integers."""
    if x.size > _FEW:
        return int(x.min()), int(x.max())
    values = x.ravel().tolist()
    return min(values), max(values)


def outlier(x: Array, low: int, end: int) -> int | None:
    """Returns a value of x outside low <= value < end, or None if there is none."""
    if x.size == 0:
        return None
    least, greatest = extremes(x)
    return least if least < low else greatest if greatest >= end else None


def ids(name: str, x: Array, count: int, *, low: int | None = None, noun: str = "id", limit: str = "") -> None:
    """Raise `IndexError` unless every id is at least `low` and less than `count`.

    Ids on a GPU are checked there, and the error is raised by the next `clip_grads`, optimizer update or `to_cpu`.

    Parameters
    ----------
    name : str
        The argument's name, for the error message.
    x : int array
    count : int
        The number of valid ids, such as the vocabulary size.
    low : int, optional
        The smallest valid id. The default is ``-count``, which allows negative ids that count from the end.
    noun : str, default "id"
        What the message calls one value, such as "label".
    limit : str, optional
        Replaces the message's description of the valid range.
    """
    low = -count if low is None else low
    on_host = isinstance(x, np.ndarray)
    bad = outlier(x, low, count) if on_host else "{}"
    if bad is None:
        return
    complaint = f"holds {noun} {bad}, but {limit or f'the {noun}s are 0 to {count - 1}'}"
    if on_host:
        raise IndexError(f"{name} {complaint}")
    later(name, x, x, low, count, IndexError, complaint)


def host_ids(
    name: str, value: Any, count: int, wanted: Shape | None = None, *, low: int = 0, noun: str = "id", limit: str = ""
) -> Array:
    """Check that a value holds valid ids, and return an int64 copy of it on the CPU.

    It raises the errors of `checks.integers` and `checks.ids`.

    Parameters
    ----------
    name : str
        The argument's name, for the error message.
    value : array-like
    count : int
        The number of valid ids, such as the vocabulary size.
    wanted : tuple of int or str, optional
        The required shape, as for `checks.shape`.
    low : int, default 0
        The smallest valid id.
    noun, limit : str, optional
        Change the wording of the message, as for `checks.ids`.

    Returns
    -------
    NumPy array of int64
    """
    x = to_cpu(integers(name, value, wanted))
    ids(name, x, count, low=low, noun=noun, limit=limit)
    return x.astype(np.int64)


def float_type(name: str, value: Any) -> np.dtype[Any]:
    """Return a value as the dtype float32 or float64, or raise `ValueError`.

    Float32 runs on the compiled kernels, and float64 is for gradient checks.

    Parameters
    ----------
    name : str
        The argument's name, for the error message.
    value : dtype-like

    Returns
    -------
    numpy.dtype
    """
    try:
        dtype = np.dtype(value)
    except TypeError:
        dtype = None
    if value is None or dtype is None or dtype not in (_FLOAT32, _FLOAT64):
        raise ValueError(f"{name} must be np.float32 or np.float64, not {value!r}")
    return dtype


def lengths(value: Any, batch: int, steps: int, like: Array, name: str = "lengths") -> Array:
    """Checks the number of real steps in each sequence, and returns an int64 copy on the device of `like`."""
    x = integers(name, value, (batch,))
    complaint = f"holds {{}}, but a length must be from 0 to the {steps} steps given"
    if not isinstance(x, np.ndarray):
        return later(name, x, like, 0, steps + 1, ValueError, complaint)
    if (bad := outlier(x, 0, steps + 1)) is not None:
        raise ValueError(f"{name} {complaint.format(bad)}")
    return on_device_of(like, index_copy(x))


def index_copy(x: Array) -> Array:
    return x.astype(np.int64, order="C").reshape(-1)


def later(
    name: str,
    x: Array,
    like: Array,
    low: int,
    end: int,
    kind: type[Exception],
    complaint: str,
    ignored: int | None = None,
) -> Array:
    """Checks integers on a GPU. A bad one is reported at the next synchronisation, in place of {} in `complaint`.

    Returns a flat int64 copy that counts from 0, with -1 for `ignored` and for bad values.
    """
    same_device(name, x, like)
    return cuda_for(x).vetted(x, low, end, (kind, f"{name} {complaint}"), ignored)


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, below_high: bool = False) -> float:
    """Check that a value is a finite real number in a range, and return it as a float.

    Parameters
    ----------
    name : str
        The argument's name, for the error message.
    value : number, or array with one element
    low, high : float, optional
        The smallest and the largest value to allow.
    below_high : bool, default False
        Refuse `high` itself.

    Returns
    -------
    float

    Raises
    ------
    TypeError
        If `value` is not a real number.
    ValueError
        If it is NaN, infinite or out of range.
    """
    if type(value) in (float, int) and low < value < high:
        return float(value)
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


def whole_number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> int:
    """Check that a value is an integer in a range, and return it as an int.

    Parameters
    ----------
    name : str
        The argument's name, for the error message.
    value : int
    low, high : int, optional
        The smallest and the largest value to allow.

    Returns
    -------
    int

    Raises
    ------
    TypeError
        If `value` is not an integer. Booleans and floats are refused.
    ValueError
        If it is out of range.
    """
    if not isinstance(value, int | Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if int(value) < low:
        raise ValueError(f"{name} must be at least {low}, not {value}")
    if int(value) > high:
        raise ValueError(f"{name} must be at most {high:,}, not {value}")
    return int(value)


def layer(name: str, part: Any) -> None:
    """Raise `TypeError` unless an object has `forward` and `backward`.

    Parameters
    ----------
    name : str
        The argument's name, for the error message.
    part : object
        It need not be a `Layer`. A class is refused, since an instance is needed.
    """
    if isinstance(part, type):
        raise TypeError(f"{name} must be a layer, not the class {part.__name__}; call it to make one")
    if not (hasattr(part, "forward") and hasattr(part, "backward")):
        raise TypeError(f"{name} must be a layer, with forward and backward, not {type(part).__name__}")


def seed(value: Any) -> int:
    """Returns the caller's seed, or else one from NumPy's global RNG."""
    return int.from_bytes(np.random.bytes(8)) if value is None else whole_number("seed", value, 0)


def positive(name: str, value: Any) -> float:
    if type(value) is float and 0 < value < math.inf:
        return value
    if (result := number(name, value)) <= 0:
        raise ValueError(f"{name} must be above 0, not {value}")
    return result


def flag(name: str, value: Any) -> bool:
    """Return a value as a bool, or raise `TypeError`.

    Parameters
    ----------
    name : str
        The argument's name, for the error message.
    value : bool
        NumPy's booleans and the integers 0 and 1 are accepted too.

    Returns
    -------
    bool
    """
    if not isinstance(value, int | np.bool_) or value not in (True, False):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def choice(name: str, value: Any, options: Sequence[Option]) -> Option:
    """Return a string if it is one of the options, or raise a `ValueError` that lists them.

    Parameters
    ----------
    name : str
        The argument's name, for the error message.
    value : str
    options : sequence of str

    Returns
    -------
    str
    """
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}")
    return options[options.index(value)]


@dataclass(kw_only=True)
class Checked:
    """A dataclass that checks its fields of the types Size, Ratio and bool."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type == Size or (field.type == Size | None and value is not None):
                setattr(self, field.name, whole_number(field.name, value, 1))
            elif field.type == Ratio or (field.type == Ratio | None and value is not None):
                setattr(self, field.name, number(field.name, value, 0, 1, below_high=True))
            elif field.type is bool or (field.type == bool | None and value is not None):
                setattr(self, field.name, flag(field.name, value))
