"""Implements the contract for float32 CuPy arrays, with cuBLAS for matmuls and `kernels/` for the rest.

No op waits for the device. This package is imported when fastseq first sees a CuPy array.
"""

from fastseq.backends import reference
from fastseq.backends.assembly import all_ops
from fastseq.backends.cuda.id_checks import vetted

globals().update(all_ops(__name__, fallback=reference))
