"""Chooses who runs an op: the compiled kernels for float32, on the host or a GPU, else the reference."""

import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, cast

import numpy as np

from fastseq.backends import cpu, doubles, reference
from fastseq.backends.contract import Array, Backend
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.reference import sampling
from fastseq.environment import bad_variable

_choice = os.environ.get("FASTSEQ_BACKEND", "")
if _choice not in ("", "reference"):
    raise bad_variable(f"FASTSEQ_BACKEND={_choice!r} is not a backend; set it to 'reference', or unset it")
_reference_only = _choice == "reference"

# These modules gather their ops as they load, so it is a test, not the type checker, that holds them to the contract.
_reference = cast(Backend, reference)
_cpu = cast(Backend, cpu)
_doubles = cast(Backend, doubles)


@cache
def _cuda() -> Any:
    return importlib.import_module("fastseq.backends.cuda")


def cuda_for(x: Any) -> Any:
    """The CUDA backend. Its kernels run on the current GPU, so x has to be there."""
    if (own := x.device.id) != (current := sys.modules["cupy"].cuda.runtime.getDevice()):
        raise ValueError(f"an array is on cuda:{own}, but cuda:{current} is current; use cupy.cuda.Device({own})")
    return _cuda()


def backend_for(x: Array) -> Backend:
    kind = x.dtype.type
    if _reference_only:
        return _reference
    if kind is np.float32:
        return _cpu if isinstance(x, np.ndarray) else cuda_for(x)
    return _doubles if kind is np.float64 and type(x) is np.ndarray else _reference


def shared_backend(arrays: Sequence[Array]) -> Backend | None:
    """None unless there are some, and one backend runs them all."""
    if not arrays:
        return None
    first = arrays[0]
    dtype = first.dtype
    for x in arrays:
        if (x.dtype is not dtype or type(x) is not np.ndarray) and backend_for(x) is not backend_for(first):
            return None
    return backend_for(first)


def start_apart(arrays: Sequence[Array]) -> bool:
    """Whether they are plain arrays of the host, of which no two begin at one address."""
    return kernels.start_apart(arrays)


def distinct_draws(points: Array, shares: Array, choices: Array, avoided: Array, sample: Array) -> bool:
    """It is no op of the contract, since it runs on the host whatever the model's device and float type."""
    runner = sampling if _reference_only else kernels
    return runner.distinct_draws(points, shares, choices, avoided, sample)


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
