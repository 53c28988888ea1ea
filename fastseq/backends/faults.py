"""Ids that are already on a GPU are checked there, since reading them would make the host wait.

A kernel skips a bad id and records it. The next synchronisation fetches that record and raises the error.
"""

import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from fastseq.backends.contract import Array

ErrorTemplate = tuple[type[Exception], str]  # the message has {} for the id

_sites: dict[ErrorTemplate, int] = {}  # each check that has run, numbered from 1
_unread: set[int] = set()  # the devices whose records may have been written since the last synchronisation


@cache
def _fault_record(device: int) -> Any:
    """Returns the device's fault record: the number of the check that failed (0 if none did), and the bad id."""
    return sys.modules["cupy"].zeros(2, np.int64)


def site_of(error: ErrorTemplate) -> int:
    return _sites.setdefault(error, len(_sites) + 1)


def writable_fault_record(device: int) -> Array:
    """Returns the array in which a kernel records a fault. The next synchronisation reads it."""
    _unread.add(device)
    return _fault_record(device)


def fetch(values: Sequence[Array], device: int) -> list[Array]:
    """Copies the values to the host in one transfer, as float64, and raises any recorded fault."""
    records = [_fault_record(device)] if device in _unread else []
    if not (parts := [*values, *records]):
        return []
    _unread.discard(device)
    cupy = sys.modules["cupy"]
    found = cupy.concatenate([x.reshape(-1).astype(np.float64, copy=False) for x in parts]).get()
    if records and found[-2]:
        site, bad = records[0].get().tolist()
        records[0].fill(0)
        kind, message = list(_sites)[site - 1]
        raise kind(f"{message.format(bad)} (found by the GPU, in an earlier call)")
    pieces = np.split(found, np.cumsum([x.size for x in values], dtype=int))
    return [piece.reshape(x.shape) for piece, x in zip(pieces, values, strict=False)]
