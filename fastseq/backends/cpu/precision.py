"""Controls whether large matrix multiplications round their operands to bfloat16."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, cast, get_args

from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu import isa
from fastseq.environment import bad_variable

Precision = Literal["float32", "bf16"]
_chosen: Precision | None = None  # the user's choice, whether or not the processor supports it


def has_bf16() -> bool:
    """The scalar kernels do not count, since they only emulate bf16, slowly."""
    return kernels.has_bf16() and isa.current() != "scalar"


def set_precision(precision: Precision) -> None:
    """Set the precision of large matrix multiplications on the CPU, for the whole process.

    The environment variable ``FASTSEQ_PRECISION`` sets the initial value. A training run saves the setting, but a model
    does not. See :doc:`/docs/conventions` for the operations that it affects.

    Parameters
    ----------
    precision : {"float32", "bf16"}
        "float32" is the default. With "bf16", the operands are rounded to bfloat16, which has 8 significant bits. Sums,
        weights, gradients and files stay in float32. A GPU refuses "bf16".

    Warns
    -----
    UserWarning
        If bfloat16 is not available, in which case the precision stays "float32". It needs an AMD processor with
        AVX-512 BF16 (Zen 4 or later), a build that is not MSVC's, and no narrower ``FASTSEQ_ISA``.

    See Also
    --------
    get_precision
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
    """Return the precision in which large matrix multiplications run on the CPU.

    Returns
    -------
    {"float32", "bf16"}
        It is "float32" if `set_precision` asked for "bf16" on a processor that does not support it.
    """
    return "bf16" if kernels.uses_bf16() else "float32"


def refuse_bf16_on_gpu() -> None:
    if _chosen == "bf16":
        raise ValueError("the precision bf16 runs only on the CPU; set the precision to float32 to use a GPU")


@contextmanager
def unless_chosen(precision: Precision) -> Iterator[None]:
    """Temporarily uses a default precision, if the processor has it and the user has set none."""
    before = kernels.uses_bf16()
    if _chosen is None:
        kernels.use_bf16(precision == "bf16" and has_bf16())
    try:
        yield
    finally:
        if _chosen is None:  # a callback may have set one meanwhile
            kernels.use_bf16(before)


if FASTSEQ_PRECISION := cast(Precision, os.environ.get("FASTSEQ_PRECISION")):
    if FASTSEQ_PRECISION not in get_args(Precision):
        raise bad_variable(f"{FASTSEQ_PRECISION=} must be 'float32' or 'bf16'")
    set_precision(FASTSEQ_PRECISION)
