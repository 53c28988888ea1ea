"""Reads a pickled list of float arrays without running any code that the file names.

NumPy's own unpickling functions trust their arguments, so a crafted file could crash them. The pickle gets inert
stand-ins instead, and the arrays are built from their bytes afterwards.
"""

import io
import pickle
import pickletools
import re
from typing import Any

import numpy as np

from fastseq.backends.contract import Array


class _Dtype:
    def __init__(self, code: str, *flags: Any) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = state[1] + self.code  # the byte order


class _Array:
    def __init__(self, *placeholder: Any) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, self.shape, self.dtype, self.fortran, self.data = state

    def build(self) -> Array:
        if not re.fullmatch("[<>]f[248]", self.dtype.code):
            raise ValueError("it holds an array of something other than floats")
        return np.frombuffer(self.data, self.dtype.code).reshape(self.shape, order="F" if self.fortran else "C")


def _from_buffer(data: bytes, dtype: _Dtype, shape: tuple[int, ...], order: str) -> _Array:
    array = _Array()
    array.__setstate__((1, shape, dtype, order == "F", data))
    return array


_STAND_INS = {
    ("numpy", "dtype"): _Dtype,
    ("numpy", "ndarray"): _Array,
    ("numpy.core.multiarray", "_reconstruct"): _Array,  # NumPy 1
    ("numpy._core.multiarray", "_reconstruct"): _Array,
    ("numpy.core.numeric", "_frombuffer"): _from_buffer,  # protocol 5
    ("numpy._core.numeric", "_frombuffer"): _from_buffer,
    ("_codecs", "encode"): lambda text, _: text.encode("latin-1"),  # bytes before protocol 3
    ("__builtin__", "bytes"): lambda: b"",
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _STAND_INS:
            raise ValueError(f"it refers to {module}.{name}, and only arrays are loaded")
        # Return a new wrapper each time, since a pickle can set attributes on any object that it is given.
        return lambda *arguments: _STAND_INS[module, name](*arguments)  # type: ignore[operator]


def loads(data: bytes) -> list[Array]:
    # The unpickler sizes its memo by the largest index, so a damaged index could allocate gigabytes.
    if any(op.name.endswith("PUT") and int(index or 0) > len(data) for op, index, _ in pickletools.genops(data)):
        raise ValueError("it is damaged")
    items = _Unpickler(io.BytesIO(data)).load()
    if not isinstance(items, list | tuple) or not all(isinstance(item, _Array) for item in items):
        raise ValueError("it holds something other than a list of arrays")
    return [item.build() for item in items]
