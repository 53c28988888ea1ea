from contextlib import nullcontext

import numpy as np

from fastseq.backends.contract import Array
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu.arrays import FLOAT32, dense, has_rows, is_dense, is_matrix, matrix, new, overwriting


def affine_forward(x: Array, W: Array, b: Array | None) -> Array:
    y = new(len(x), W.shape[1])
    kernels.matmul(matrix(x), matrix(W), y, b if b is None else dense(b))
    return y


def affine_backward(x: Array, W: Array, dy: Array, dW: Array, db: Array | None) -> Array:
    dy, dx = matrix(dy), new(*x.shape)
    kernels.matmul(dy, matrix(W).T, dx)
    write_weight_gradients(x, dy, dW, db)
    return dx


def write_weight_gradients(x: Array, dy: Array, dW: Array, db: Array | None) -> None:
    with overwriting(dW, is_matrix) as dW, nullcontext() if db is None else overwriting(db, is_dense) as db:
        weight_gradients(matrix(x), dy, dW, db)


def weight_gradients(
    x: Array, dy: Array, dW: Array, db: Array | None, factor: float = 1.0, accumulate: bool = False
) -> None:
    """dW = factor * x^T dy and db = factor * the column sums of dy, for arrays that the kernels can address."""
    if has_rows(dW):
        kernels.matmul(x.T, dy, dW, None, db, factor, accumulate)
        return
    kernels.matmul(dy.T, x, dW.T, None, None, factor, accumulate)  # a tied weight's gradient is Fortran-ordered
    if db is not None:
        kernels.matmul(np.ones((1, len(dy)), FLOAT32), dy, db[None], None, None, factor, accumulate)
