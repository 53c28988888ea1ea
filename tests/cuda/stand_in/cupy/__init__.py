"""A strict stand-in for CuPy, on the host. It has only some of CuPy's names, and refuses what CuPy refuses."""

from types import SimpleNamespace

import numpy as np
from numpy import float16, float32, float64, inf, int32, int64, newaxis, uint32, uint64

from tests.backends.guarded import guarded

from .arrays import counts as _counts
from .arrays import device_arrays_first, ndarray, no_lists, strict, unwrapped, wrapped
from .raw import RawModule

# Each name, and the keywords that it takes.
ELEMENTWISE = dict.fromkeys(["exp", "isfinite", "log", "logaddexp", "maximum", "minimum", "sqrt", "tanh", "where"], "")
CREATING = dict.fromkeys(["arange", "full", "ones", "zeros"], "dtype")
ON_ARRAYS = {
    **dict.fromkeys(["ascontiguousarray", "broadcast_to", "empty_like", "hstack", "matmul", "shape"], ""),
    **dict.fromkeys(["argmax", "concatenate", "split", "stack", "sum", "take_along_axis"], "axis"),
    "argsort": "axis kind",
    "dot": "out",  # NumPy, too, wants it C-ordered and of the exact type
    "zeros_like": "dtype shape",
}
FUNCTIONS = ELEMENTWISE | CREATING | ON_ARRAYS
for _group, _check in (ELEMENTWISE, no_lists), (CREATING, None), (ON_ARRAYS, device_arrays_first):
    globals().update({name: strict(getattr(np, name), keywords, _check) for name, keywords in _group.items()})
add, finfo = SimpleNamespace(at=strict(np.add.at, check=device_arrays_first)), np.finfo
random = SimpleNamespace(randn=strict(np.random.randn))
cuda = SimpleNamespace(
    runtime=SimpleNamespace(getDevice=lambda: 0, getDeviceCount=lambda: 1),
    Device=lambda number=0: SimpleNamespace(use=lambda: None, synchronize=lambda: None),
    MemoryPool=lambda: SimpleNamespace(malloc=None),
    set_allocator=lambda allocator: None,
)


def get_default_memory_pool():
    return SimpleNamespace(total_bytes=lambda: 0)


def empty(shape, dtype=float):
    """It holds what would spoil a result, and ends at an unreadable page."""
    return wrapped(guarded(np.full(shape, np.nan if np.dtype(dtype).kind == "f" else 1 << 30, dtype)))


def array(obj, dtype=None):
    on_device = isinstance(obj, ndarray) or (isinstance(obj, list) and all(isinstance(x, ndarray) for x in obj))
    if (host := np.asarray(unwrapped(obj) if on_device else obj, dtype)).dtype.kind not in "biuf":
        raise ValueError(f"unsupported dtype {host.dtype}")
    return wrapped(guarded(host.astype(host.dtype.type), "F" if np.isfortran(host) else "C"))


def asarray(a):
    return a if isinstance(a, ndarray) else array(a)


def asnumpy(a):
    return a.get() if isinstance(a, ndarray) else np.asarray(a)
