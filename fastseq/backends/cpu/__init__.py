"""Implements the contract for float32 with the compiled kernels. Nothing here calls NumPy's BLAS."""

import importlib.util
from typing import TYPE_CHECKING

if importlib.util.find_spec(f"{__name__}._fastseq_kernels") is None:
    raise ImportError(
        f"fastseq's kernels are not built in {__path__[0]}. If that is a source folder, it hides any installed "
        "copy: start Python in another folder, or build in place with `pip install -e .`"
    )

from fastseq.backends import reference
from fastseq.backends.assembly import Op, all_ops
from fastseq.backends.cpu import isa, precision, threadpoolctl_hook, threads

globals().update(all_ops(__name__, fallback=reference))

if TYPE_CHECKING:

    def __getattr__(name: str) -> Op: ...
