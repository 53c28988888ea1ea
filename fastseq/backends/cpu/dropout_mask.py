from fastseq.backends.contract import Array, DropoutMask
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu.arrays import new, rows


def dropout(x: Array, mask: DropoutMask) -> Array:
    out = new(*x.shape)
    kernels.dropout(rows(x), mask, out)
    return out
