"""Checks ids on the device. `backends/faults.py` reports the bad ones."""

import cupy
import numpy as np

from fastseq.backends.contract import Array
from fastseq.backends.cuda.launcher import launch
from fastseq.backends.faults import ErrorTemplate, site_of, writable_fault_record


def vetted(ids: Array, low: int, end: int, error: ErrorTemplate, ignored: int | None = None) -> Array:
    """Returns a flat int64 copy with no negative ids but -1, which replaces `ignored` and any id outside [low, end)."""
    flat = ids.astype(np.int64, order="C").reshape(-1)
    record = writable_fault_record(cupy.cuda.runtime.getDevice())
    launch("vet_ids", len(flat), flat, low, end, ignored is not None, ignored or 0, site_of(error), record, flat)
    return flat
