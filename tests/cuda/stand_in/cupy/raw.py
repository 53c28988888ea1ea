"""`RawModule`, which builds its source for the host."""

import ctypes
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from .arrays import counts, ndarray

HEADER = Path(__file__).with_name("host_device.h")
FLAGS = "-O2", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-Wall", "-Werror"  # fortified longjmp refuses other stacks


def built(code, options):
    """It is kept in CUPY_CACHE_DIR, as CuPy's own results are."""
    exports = "".join(f"EXPORT({name})\n" for name in re.findall(r"^KERNEL (\w+)", code, re.MULTILINE))
    text = f"{HEADER.read_text()}\n{code}\n{exports}"
    library = Path(os.environ["CUPY_CACHE_DIR"], f"{hashlib.sha256(text.encode()).hexdigest()}.so")
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            command = [os.environ.get("CXX", "c++"), *options, *FLAGS, "-x", "c++", "-", "-o", f"{folder}/built"]
            subprocess.run(command, input=text, text=True, check=True)
            os.replace(f"{folder}/built", library)
    return ctypes.CDLL(str(library))


def passed(argument):
    """Its kind and its bytes. As in CuPy, strides are ignored and a Python number has 64 bits."""
    if isinstance(argument, np.ndarray):
        raise TypeError("a NumPy array cannot be a kernel's argument")
    if isinstance(argument, ndarray):
        return "p", np.array(argument.data.ptr, np.uint64)
    return (value := np.array(argument)).dtype.kind, value


class RawModule:
    def __init__(self, *, code, options=()):
        self._library = built(code, options)

    def get_function(self, name):
        function = getattr(self._library, f"launch_{name}")
        function.restype = ctypes.c_char_p

        def kernel(grid, block, args):
            kinds, values = zip(*map(passed, args), strict=True)
            pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
            types = "".join(f"{kind}{value.itemsize}" for kind, value in zip(kinds, values, strict=True))
            counts["launches"] += 1
            if fault := function(*grid, *block, pointers, types.encode()):
                raise RuntimeError(f"{name}: {fault.decode()}")

        return kernel
