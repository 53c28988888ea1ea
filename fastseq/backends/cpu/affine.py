"""Matrix multiplication. An activation, or its gradient, is applied while the results are still in cache."""

import numpy as np

from fastseq.backends.compressed import CompressedWeight
from fastseq.backends.contract import Activation, Array, Saved
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu import compressed_matmul
from fastseq.backends.cpu.arrays import FLOAT32, dense, has_rows, is_dense, is_matrix, matrix, new, overwriting
from fastseq.backends.cpu.epilogue import Epilogue
from fastseq.backends.cpu.packing import packed_copy


def affine_forward(x: Array, W: Array, b: Array | None) -> Array:
    if (y := kernels.small_affine(x, W, b, False)) is not None:
        return y
    if isinstance(W, CompressedWeight):
        return compressed_matmul.multiplied(x, W, b)
    y = new(len(x), W.shape[1])
    kernels.matmul(matrix(x), matrix(W), y, b if b is None else dense(b), None, 1.0, False, None, packed_copy(W))
    return y


def activated_affine(
    x: Array, W: Array, b: Array | None, activation: Activation, for_backward: bool = True
) -> tuple[Array, Saved]:
    writes_slopes = for_backward and activation != "relu"  # ReLU's slopes can be read from y
    if isinstance(W, CompressedWeight):
        slopes = new(len(x), compressed_matmul.padded_width(W)) if writes_slopes else None
        y = compressed_matmul.multiplied(x, W, b, Epilogue(activation, False, slopes))
        slopes = None if slopes is None else compressed_matmul.real_columns(slopes, W)
    else:
        y = new(len(x), W.shape[1])
        slopes = new(*y.shape) if writes_slopes else None
        bias = b if b is None else dense(b)
        epilogue = Epilogue(activation, False, slopes)
        kernels.matmul(matrix(x), matrix(W), y, bias, None, 1.0, False, epilogue, packed_copy(W))
    if not for_backward:
        return y, None
    return y, Epilogue(activation, True, y if slopes is None else slopes)


def affine_backward(x: Array, W: Array, dy: Array, dW: Array | None, db: Array | None, slopes: Saved = None) -> Array:
    if slopes is None and (dx := kernels.small_affine_backward(x, W, dy, dW, db, False)) is not None:
        return dx
    dy = matrix(dy)
    if isinstance(W, CompressedWeight):
        write_weight_gradients(x, dy, None, db)
        return compressed_matmul.input_gradient(dy, W, slopes)
    dx = new(*x.shape)
    if slopes is None:
        kernels.matmul(dy, matrix(W).T, dx)
        write_weight_gradients(x, dy, dW, db)
    else:  # the layer below multiplies by dx next, so dx is written last to keep it in cache
        write_weight_gradients(x, dy, dW, db)
        kernels.matmul(dy, matrix(W).T, dx, epilogue=slopes)
    return dx


def matmul(a: Array, b: Array, out: Array, factor: float, accumulate: bool) -> None:
    if has_rows(out):
        kernels.matmul(matrix(a), matrix(b), out, None, None, factor, accumulate)
    elif has_rows(out.T):
        kernels.matmul(matrix(b).T, matrix(a).T, out.T, None, None, factor, accumulate)
    else:
        out[...] = factor * affine_forward(a, b, None) + (out if accumulate else 0)


def write_weight_gradients(x: Array, dy: Array, dW: Array | None, db: Array | None) -> None:
    with overwriting(dW, is_matrix) as dW, overwriting(db, is_dense) as db:
        weight_gradients(x if dW is None else matrix(x), dy, dW, db)


def weight_gradients(
    x: Array, dy: Array, dW: Array | None, db: Array | None, factor: float = 1.0, accumulate: bool = False
) -> None:
    """dW = factor * x^T dy and db = factor * the column sums of dy, for arrays that the kernels can address."""
    if dW is not None and has_rows(dW):
        kernels.matmul(x.T, dy, dW, None, db, factor, accumulate)
        return
    if dW is not None:
        kernels.matmul(dy.T, x, dW.T, None, None, factor, accumulate)  # a tied weight's gradient is Fortran-ordered
    if db is not None:
        kernels.matmul(np.ones((1, len(dy)), FLOAT32), dy, db[None], None, None, factor, accumulate)
