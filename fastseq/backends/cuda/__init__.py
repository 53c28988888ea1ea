"""The ops of the contract for float32 CuPy arrays: cuBLAS for the products, and `kernels/` around them.

No op waits for the device. This package is imported when the first CuPy array is met.
"""

from typing import TYPE_CHECKING

from fastseq.backends import reference
from fastseq.backends.assembly import Op, all_ops
from fastseq.backends.cuda.vetting import vetted

globals().update(all_ops(__name__, fallback=reference))

if TYPE_CHECKING:

    def __getattr__(name: str) -> Op: ...
