"""Checks ids on the device. `backends/faults.py` reports what it finds."""

import cupy
import numpy as np

from fastseq.backends.contract import Array
from fastseq.backends.cuda.launcher import launch
from fastseq.backends.faults import Complaint, note_to_write, site_of


def vetted(ids: Array, low: int, end: int, complaint: Complaint, ignored: int | None = None) -> Array:
    """A flat int64 copy that counts from 0, with -1 for `ignored` and for any outside low <= id < end."""
    flat = ids.astype(np.int64, order="C").reshape(-1)
    note = note_to_write(cupy.cuda.runtime.getDevice())
    launch("vet_ids", len(flat), flat, low, end, ignored is not None, ignored or 0, site_of(complaint), note, flat)
    return flat
