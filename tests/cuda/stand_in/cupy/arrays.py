"""An array that holds a NumPy array without being one."""

import operator
import sys
from collections import Counter
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

counts = Counter()  # of "waits" and "launches"

# Each name, and the keywords that it takes.
METHODS = {
    "all": "axis",
    "any": "axis",
    "argmax": "axis",
    "astype": "order copy",
    "copy": "order",
    "cumsum": "axis",
    "fill": "",
    "flatten": "",
    "max": "axis keepdims",
    "mean": "axis keepdims",
    "min": "axis keepdims",
    "ravel": "",
    "repeat": "axis",
    "reshape": "",
    "sum": "axis keepdims dtype",
    "swapaxes": "",
    "transpose": "",
}
ATTRIBUTES = "shape", "dtype", "ndim", "size", "strides", "itemsize", "T"
OPERATORS = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "rshift"  # and r..., i...
OTHER_OPERATORS = "matmul", "lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert"


class Pointer(NamedTuple):
    memory: np.ndarray
    offset: int = 0

    @property
    def ptr(self):
        return self.memory.ctypes.data + self.offset

    def __add__(self, offset):
        return Pointer(self.memory, self.offset + offset)


def wrapped(value):
    if isinstance(value, list | tuple):
        return type(value)(map(wrapped, value))
    if not isinstance(value, np.ndarray | np.generic):
        return value
    result = object.__new__(ndarray)
    result._host = np.asarray(value)
    return result


def unwrapped(value):
    if isinstance(value, np.ndarray):
        raise TypeError("a NumPy array cannot be mixed with device arrays")
    if type(value) in (list, tuple):
        return type(value)(map(unwrapped, value))
    return value._host if isinstance(value, ndarray) else value


def strict(function, keywords=""):
    def call(*args, **kwargs):
        if unknown := kwargs.keys() - set(keywords.split()):
            raise TypeError(f"{function.__name__} does not take {unknown}")
        with np.errstate(all="ignore"):  # a GPU gives no warnings
            result = function(*unwrapped(args), **{name: unwrapped(x) for name, x in kwargs.items()})
        return next((x for x in (*args, *kwargs.values()) if getattr(x, "_host", x) is result), wrapped(result))

    return call


def waiting(function):
    def call(self, *args, **kwargs):
        counts["waits"] += 1
        return function(self._host, *args, **kwargs)

    return call


def index(key):
    """Indices may come from the host. A mask has to be counted, which means waiting."""
    parts = [getattr(part, "_host", part) for part in (key if isinstance(key, tuple) else (key,))]
    counts["waits"] += any(isinstance(part, np.ndarray) and part.dtype == bool for part in parts)
    return tuple(parts)


class ndarray:
    __slots__ = ("_host",)
    __hash__ = None
    device = SimpleNamespace(id=0)
    get = waiting(lambda x, order="C": x.copy(order))
    item, tolist = waiting(np.ndarray.item), waiting(np.ndarray.tolist)
    __bool__, __float__, __int__, __format__ = map(waiting, (bool, float, int, format))

    def __init__(self, shape, dtype, memptr, strides):
        self._host = np.ndarray(shape, dtype, memptr.memory, memptr.offset, strides)

    @property
    def flags(self):
        return SimpleNamespace(c_contiguous=self._host.flags.c_contiguous, f_contiguous=self._host.flags.f_contiguous)

    @property
    def base(self):
        return None if self._host.base is None else self

    @property
    def data(self):
        return Pointer(self._host)

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key):
        return wrapped(self._host[index(key)])

    def __setitem__(self, key, value):
        self._host[index(key)] = unwrapped(value)

    def __array__(self, *args, **kwargs):
        raise TypeError("a device array cannot become a NumPy array implicitly; use get()")

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        return strict(getattr(ufunc, method), "out")(*inputs, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        own = getattr(sys.modules[__package__], function.__name__, None)
        return NotImplemented if own is None else own(*args, **kwargs)

    def __reduce__(self):
        return wrapped, (self.get(),)

    def __repr__(self):
        return f"device {self._host!r}"


for name, keywords in METHODS.items():
    setattr(ndarray, name, strict(getattr(np.ndarray, name), keywords))
for name in ATTRIBUTES:
    getter = operator.attrgetter(f"_host.{name}")
    setattr(ndarray, name, property(lambda self, getter=getter: wrapped(getter(self))))
for name in *OTHER_OPERATORS, *(side + name for name in OPERATORS for side in ("", "r", "i")):
    setattr(ndarray, f"__{name}__", strict(getattr(np.ndarray, f"__{name}__")))
