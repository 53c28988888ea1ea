"""Chooses who runs an op: the compiled kernels for float32, on the host or a GPU, else the reference."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from fastseq.backends import cpu, reference
from fastseq.backends.contract import Array, Backend
from fastseq.backends.devices import cuda_for

_choice = os.environ.get("FASTSEQ_BACKEND", "")
if _choice not in ("", "reference"):
    raise ValueError(f"FASTSEQ_BACKEND={_choice!r} is not a backend; set it to 'reference', or unset it")
_reference_only = _choice == "reference"


def backend_for(x: Array) -> Backend:
    if x.dtype.type is not np.float32 or _reference_only:
        return reference
    return cpu if isinstance(x, np.ndarray) else cuda_for(x)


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
