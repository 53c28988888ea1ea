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
    "view": "",
}
KEEPING_ORDER = "astype", "copy", "empty_like", "zeros_like"  # CuPy makes every other new array in C order
ATTRIBUTES = "shape", "dtype", "ndim", "size", "strides", "itemsize", "nbytes"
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


class Flags(NamedTuple):
    c_contiguous: bool
    f_contiguous: bool


def wrapped(value, source=None, order="K"):
    """A view of the device array `source` gets its owner as `base`. Any other array is put in this order."""
    if isinstance(value, list | tuple):
        return type(value)(wrapped(x, source, order) for x in value)
    if not isinstance(value, np.ndarray | np.generic):
        return value
    result = object.__new__(ndarray)
    if isinstance(source, ndarray) and np.may_share_memory(value, source._host):
        result._host, result.base = value, source if source.base is None else source.base
    else:
        result._host, result.base = np.asarray(value, order=order), None
    return result


def unwrapped(value):
    if isinstance(value, np.ndarray):
        raise TypeError("a NumPy array cannot be mixed with device arrays")
    if type(value) in (list, tuple):
        return type(value)(map(unwrapped, value))
    return value._host if isinstance(value, ndarray) else value


def no_lists(args):
    """An elementwise function takes device arrays and scalars."""
    if any(isinstance(x, list | tuple) for x in args):
        raise TypeError("a list cannot be mixed with device arrays")


def device_arrays_first(args):
    parts = args[0] if isinstance(args[0], list | tuple) else args[:1]
    if not all(isinstance(x, ndarray) for x in parts):
        raise TypeError("the first argument must be on the device")


def strict(function, keywords="", check=None):
    order = "K" if function.__name__ in KEEPING_ORDER else "C"

    def call(*args, **kwargs):
        if unknown := kwargs.keys() - set(keywords.split()):
            raise TypeError(f"{function.__name__} does not take {unknown}")
        if kwargs.get("kind") not in (None, "stable"):
            raise ValueError("every sort is stable")
        if check is not None:
            check(args)
        with np.errstate(all="ignore"):  # a GPU gives no warnings
            result = function(*unwrapped(args), **{name: unwrapped(x) for name, x in kwargs.items()})
        for given in *args, *kwargs.values():
            if isinstance(given, ndarray) and given._host is result:
                return given
        return wrapped(result, args[0], order)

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
    __slots__ = "_host", "base"
    __hash__ = None
    device = SimpleNamespace(id=0)
    get = waiting(lambda x, order="C": x.copy(order))
    item, tolist = waiting(np.ndarray.item), waiting(np.ndarray.tolist)
    __bool__, __float__, __int__, __format__ = map(waiting, (bool, float, int, format))

    def __init__(self, shape, dtype, memptr, strides):
        self._host = np.ndarray(shape, dtype, memptr.memory, memptr.offset, strides)
        self.base = None

    @property
    def flags(self):
        return Flags(self._host.flags.c_contiguous, self._host.flags.f_contiguous)

    @property
    def T(self):
        return self if self.ndim < 2 else self.transpose()

    @property
    def data(self):
        return Pointer(self._host)

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key):
        parts = index(key)
        if not any(part is ... for part in parts):
            parts = *parts, ...  # a single element is a view too
        return wrapped(self._host[parts], self, "C")

    def __setitem__(self, key, value):
        if isinstance(value, list | tuple | np.ndarray):
            raise ValueError("only a scalar or a device array can be assigned")
        parts, value = index(key), unwrapped(value)
        if not any(isinstance(part, list | np.ndarray) for part in parts):
            self._host[parts] = value
            return
        wanted = np.empty_like(self._host[parts])
        wanted[...] = value
        self._host[parts] = wanted
        if not np.array_equal(self._host[parts], wanted, equal_nan=True):
            raise RuntimeError("an index is repeated with different values, of which a GPU keeps any one")

    def __array__(self, *args, **kwargs):
        raise TypeError("a device array cannot become a NumPy array implicitly; use get()")

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        return strict(ufunc, "out", no_lists)(*inputs, **kwargs) if method == "__call__" else NotImplemented

    def __array_function__(self, function, types, args, kwargs):
        own = getattr(sys.modules[__package__], function.__name__, None)
        return NotImplemented if own is None else own(*args, **kwargs)

    def __reduce__(self):
        return wrapped, (self.get(order="A"),)

    def __copy__(self):
        return self.copy()

    def __deepcopy__(self, memo):
        return self.copy()

    def __repr__(self):
        return f"device {self._host!r}"


for name, keywords in METHODS.items():
    setattr(ndarray, name, strict(getattr(np.ndarray, name), keywords))
for name in ATTRIBUTES:
    setattr(ndarray, name, property(operator.attrgetter(f"_host.{name}")))
for name in *OTHER_OPERATORS, *(side + name for name in OPERATORS for side in ("", "r", "i")):
    setattr(ndarray, f"__{name}__", strict(getattr(np.ndarray, f"__{name}__"), check=no_lists))
