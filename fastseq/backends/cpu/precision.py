"""Whether large matrix products round their operands to bfloat16."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, cast, get_args

from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu import isa
from fastseq.environment import bad_variable

Precision = Literal["float32", "bf16"]
_chosen: Precision | None = None  # by the user, whether or not the processor has it


def has_bf16() -> bool:
    """The scalar kernels can only imitate it, slowly."""
    return kernels.has_bf16() and isa.current() != "scalar"


def set_precision(precision: Precision) -> None:
    """With "bf16", large products on the CPU round their operands. Sums, weights and all else stay float32.

    A processor on which that is no faster stays in float32, with a warning: any but an AMD with AVX-512 BF16.
    """
    if not isinstance(precision, str) or precision not in get_args(Precision):
        raise ValueError(f"precision must be 'float32' or 'bf16', not {precision!r}")
    global _chosen
    _chosen = precision
    kernels.use_bf16(precision == "bf16" and has_bf16())
    if precision != get_precision():
        needs = "bf16 needs AVX-512 BF16 in an AMD CPU and in the build, and no narrower FASTSEQ_ISA"
        warnings.warn(f"{needs}; the kernels are {isa.current()}, and fastseq stays in float32", stacklevel=2)


def get_precision() -> Precision:
    """That in which products run now."""
    return "bf16" if kernels.uses_bf16() else "float32"


@contextmanager
def unless_chosen(precision: Precision | None) -> Iterator[None]:
    """Uses a saved run's precision for a while, if the user has set none."""
    global _chosen
    if _chosen is not None or precision is None or precision == get_precision():
        yield
        return
    try:
        set_precision(precision)
        yield
    finally:
        set_precision("float32")
        _chosen = None


if FASTSEQ_PRECISION := cast(Precision, os.environ.get("FASTSEQ_PRECISION")):
    if FASTSEQ_PRECISION not in get_args(Precision):
        raise bad_variable(f"{FASTSEQ_PRECISION=} must be 'float32' or 'bf16'")
    set_precision(FASTSEQ_PRECISION)
