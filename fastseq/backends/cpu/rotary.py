import numpy as np

from fastseq.backends.contract import Array
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu.arrays import overwriting, rows


def rotate(x: Array, cos_sin: Array, positions: Array, inverse: bool, out: Array) -> None:
    with overwriting(out) as out:
        kernels.rotate(rows(x), rows(cos_sin), np.ascontiguousarray(positions, np.int64), inverse, out)
