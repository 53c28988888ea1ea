"""Chooses who runs an op: the compiled kernels for float32, on the host or a GPU, else the reference."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, cast

import numpy as np

from fastseq.backends import cpu, reference
from fastseq.backends.contract import Array, Backend
from fastseq.environment import bad_variable

_choice = os.environ.get("FASTSEQ_BACKEND", "")
if _choice not in ("", "reference"):
    raise bad_variable(f"FASTSEQ_BACKEND={_choice!r} is not a backend; set it to 'reference', or unset it")
_reference_only = _choice == "reference"

# These modules gather their ops as they load, so it is a test, not the type checker, that holds them to the contract.
_reference = cast(Backend, reference)
_cpu = cast(Backend, cpu)


@cache
def _cuda() -> Any:
    return importlib.import_module("fastseq.backends.cuda")


def cuda_for(x: Any) -> Any:
    """The CUDA backend. Its kernels run on the current GPU, so x has to be there."""
    if (own := x.device.id) != (current := sys.modules["cupy"].cuda.runtime.getDevice()):
        raise ValueError(f"an array is on cuda:{own}, but cuda:{current} is current; use cupy.cuda.Device({own})")
    return _cuda()


def backend_for(x: Array) -> Backend:
    if x.dtype.type is not np.float32 or _reference_only:
        return _reference
    return _cpu if isinstance(x, np.ndarray) else cuda_for(x)


def reference_only() -> bool:
    return _reference_only


@contextmanager
def using_reference(enabled: bool = True) -> Iterator[None]:
    """Overrides FASTSEQ_BACKEND for a while, in every thread. For comparisons."""
    global _reference_only
    previous, _reference_only = _reference_only, enabled
    try:
        yield
    finally:
        _reference_only = previous
