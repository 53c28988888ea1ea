"""Ids that are already on a GPU are checked there, since reading them would make the host wait.

A bad one is skipped and noted. The next wait brings the note along, and raises.
"""

import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from fastseq.backends.contract import Array

Complaint = tuple[type[Exception], str]  # the message has {} for the id

_sites: dict[Complaint, int] = {}  # each place that has been checked, numbered from 1
_unread: set[int] = set()  # the devices whose notes may have been written since the last wait


@cache
def _note(device: int) -> Any:
    """The site, or 0, and the id."""
    return sys.modules["cupy"].zeros(2, np.int64)


def site_of(complaint: Complaint) -> int:
    return _sites.setdefault(complaint, len(_sites) + 1)


def note_to_write(device: int) -> Array:
    """Where a kernel leaves the site and the id of a fault. The next wait reads it."""
    _unread.add(device)
    return _note(device)


def fetch(values: Sequence[Array], device: int) -> list[Array]:
    """In one transfer, as float64."""
    notes = [_note(device)] if device in _unread else []
    if not (parts := [*values, *notes]):
        return []
    _unread.discard(device)
    cupy = sys.modules["cupy"]
    found = cupy.concatenate([x.reshape(-1).astype(np.float64, copy=False) for x in parts]).get()
    if notes and found[-2]:
        site, bad = notes[0].get().tolist()
        notes[0].fill(0)
        kind, message = list(_sites)[site - 1]
        raise kind(f"{message.format(bad)} (found by the GPU, in an earlier call)")
    pieces = np.split(found, np.cumsum([x.size for x in values], dtype=int))
    return [piece.reshape(x.shape) for piece, x in zip(pieces, values, strict=False)]
