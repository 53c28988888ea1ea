"""Chooses the backend for an op: the compiled CPU or GPU kernels for float32, and otherwise the reference."""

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
from fastseq.backends.cpu.precision import refuse_bf16_on_gpu
from fastseq.backends.devices import ON_HOST
from fastseq.backends.reference import sampling
from fastseq.environment import bad_variable

_choice = os.environ.get("FASTSEQ_BACKEND", "")
if _choice not in ("", "reference"):
    raise bad_variable(f"FASTSEQ_BACKEND={_choice!r} is not a backend; set it to 'reference', or unset it")
_reference_only = _choice == "reference"

# These modules collect their ops at import, so a test checks them against the contract. The type checker cannot.
_reference = cast(Backend, reference)
_cpu = cast(Backend, cpu)
_doubles = cast(Backend, doubles)


@cache
def _cuda() -> Any:
    return importlib.import_module("fastseq.backends.cuda")


def cuda_for(x: Any) -> Any:
    """Returns the CUDA backend. Its kernels run on the current GPU, so x must be on that GPU."""
    if (own := x.device.id) != (current := sys.modules["cupy"].cuda.runtime.getDevice()):
        raise ValueError(f"an array is on cuda:{own}, but cuda:{current} is current; use cupy.cuda.Device({own})")
    refuse_bf16_on_gpu()
    return _cuda()


def backend_for(x: Array) -> Backend:
    kind = x.dtype.type
    if _reference_only:
        return _reference
    if kind is np.float32:
        return _cpu if isinstance(x, ON_HOST) else cuda_for(x)
    return _doubles if kind is np.float64 and type(x) is np.ndarray else _reference


def runs_on_cpu_kernels(x: Array) -> bool:
    return backend_for(x) is _cpu


def shared_backend(arrays: Sequence[Array]) -> Backend | None:
    """Returns the backend that runs all the arrays, or None if there are no arrays or their backends differ."""
    if not arrays:
        return None
    first = arrays[0]
    dtype = first.dtype
    for x in arrays:
        if (x.dtype is not dtype or type(x) is not np.ndarray) and backend_for(x) is not backend_for(first):
            return None
    return backend_for(first)


def start_apart(arrays: Sequence[Array]) -> bool:
    """Returns whether all are plain NumPy arrays and no two of them start at the same address."""
    return kernels.start_apart(arrays)


def distinct_draws(uniforms: Array, thresholds: Array, choices: Array, avoided: Array, sample: Array) -> bool:
    """Samples distinct ids. This is not in the contract, since it runs on the CPU for any device and float type."""
    runner = sampling if _reference_only else kernels
    return runner.distinct_draws(uniforms, thresholds, choices, avoided, sample)


def reference_only() -> bool:
    return _reference_only


@contextmanager
def using_reference(enabled: bool = True) -> Iterator[None]:
    """Temporarily overrides FASTSEQ_BACKEND in every thread, so that backends can be compared."""
    global _reference_only
    previous, _reference_only = _reference_only, enabled
    try:
        yield
    finally:
        _reference_only = previous
