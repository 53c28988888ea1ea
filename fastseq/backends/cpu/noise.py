from fastseq.backends.contract import Array, DropoutDraw
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu.arrays import new, rows


def dropout(x: Array, draw: DropoutDraw) -> Array:
    out = new(*x.shape)
    kernels.dropout(rows(x), draw, out)
    return out
