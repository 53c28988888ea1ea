"""Small tools that many layers share."""

import math
from collections.abc import Callable
from operator import attrgetter
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array, Scalar
from fastseq.backends.tape import each_step

Value = TypeVar("Value")


def add(x: ArrayLike, y: ArrayLike) -> Array:
    """Add two arrays of the same shape, in a way that decoding can replay.

    Use it in place of NumPy's ``+`` in the `forward` of a `Layer` that sets `replayable`. It also runs on fastseq's
    thread pool.

    Parameters
    ----------
    x : array of any shape
    y : array of the same shape
        It is converted to the float type of `x`, and is not broadcast.

    Returns
    -------
    array of the same shape
        A new array, ``x + y``.

    See Also
    --------
    each_step : Make any other function of arrays replayable.
    """
    x = checks.floats("x", x)
    y = checks.floats("y", y, x.shape, x)
    return backend_for(x).add_dropped(as_rows(x), as_rows(y), None).reshape(x.shape)


def as_loss(value: Scalar) -> np.float64:
    """Return a loss as a float64. On a GPU it stays a 0-D array, since reading it would wait for the device."""
    return np.float64(value) if isinstance(value, float) else value


def as_rows(x: Array) -> Array:
    """Reshape (..., D) to (R, D)."""
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), math.prod(x.shape[-1:]))


def bias_of(weights: list[Array]) -> Array | None:
    return weights[1] if len(weights) > 1 else None


def copied(x: Array) -> Array:
    """Return a copy in recycled memory, which is faster to fill than that of ``x.copy()``."""
    copy = backend_for(x).empty(x.shape, x)
    each_step(copy.__setitem__, ..., x)
    return copy


def checked_result(layer: object, method: str, value: Any, shape: checks.Shape, like: Array) -> Array:
    """Check what a child returned, and convert it to the float type of `like`. NumPy code often gives float64."""
    if type(value) is type(like) and value.shape == shape and value.dtype == like.dtype:
        return value
    name = f"the result of {type(layer).__name__}.{method}"
    if value is None:
        raise TypeError(f"{name} is None, but an array is needed; does it lack a return?")
    return checks.floats(name, value, shape, like)


class Like(NamedTuple):
    """An array's shape, float type and device, without its memory."""

    shape: tuple[int, ...]
    sample: Array  # empty

    @classmethod
    def of(cls, x: Array) -> "Like":
        return cls(x.shape, backend_for(x).empty((0,), x))

    def checked(self, name: str, value: ArrayLike) -> Array:
        return checks.floats(name, value, self.shape, self.sample)


class derived(Generic[Value]):
    """A property that a subclass may override by setting an attribute of the same name."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__
        self.__doc__ = compute.__doc__

    def __get__(self, layer: object, cls: type | None = None) -> Value:
        return self if layer is None else self._compute(layer)  # type: ignore[return-value]


def delegated(holder: str, name: str) -> Any:
    """Return a property that reads and writes ``self.<holder>.<name>``."""

    def write(self: object, value: object) -> None:
        setattr(getattr(self, holder), name, value)

    return property(attrgetter(f"{holder}.{name}"), write, doc=f"The same as ``{holder}.{name}``.")


def list_entry(list_name: str, index: int) -> Any:
    """Return a property for one of a layer's own `params` or `grads`. An absent bias reads as None."""

    def read(layer: object) -> Array | None:
        """The entry of `params` or `grads` that has this name. Assigning to it replaces that entry."""
        arrays = getattr(layer, f"_own_{list_name}")
        return arrays[index] if index < len(arrays) else None

    def replace(layer: object, value: Array) -> None:
        getattr(layer, list_name)[index] = value

    return property(read, replace)
