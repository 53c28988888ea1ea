"""Selects the instruction set: the widest that the CPU supports, unless FASTSEQ_ISA names another."""

import os

from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.environment import bad_variable

available = kernels.instruction_sets
current = kernels.instruction_set
select = kernels.select_instruction_set

if _wanted := os.environ.get("FASTSEQ_ISA"):
    if _wanted not in available():
        raise bad_variable(
            f"FASTSEQ_ISA={_wanted!r} is not one of the choices on this processor: {', '.join(available())}"
        )
    select(_wanted)
