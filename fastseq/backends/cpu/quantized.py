"""Multiplication by a quantised matrix (D, H). The kernels work on whole strips of its columns."""

from typing import Any

import numpy as np

from fastseq.backends.compressed import STRIP, CompressedWeight
from fastseq.backends.contract import Array
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu.arrays import dense, new, rows
from fastseq.backends.tape import each_step

BAND = 1 << 21  # the number of weights that backward dequantises at a time


def padded_width(W: CompressedWeight) -> int:
    if W.is_transposed:
        raise ValueError("a quantised matrix cannot be multiplied by when it is transposed; use W.astype(np.float32)")
    return len(W.codes.scales) * STRIP


def real_columns(padded: Array, W: CompressedWeight) -> Array:
    return padded if padded.shape[1] == W.shape[1] else padded[:, W.first : W.first + W.shape[1]]


def multiplied(x: Array, W: CompressedWeight, b: Array | None, epilogue: Any = None) -> Array:
    y = new(len(x), padded_width(W))
    if b is not None and len(b) < y.shape[1]:
        b = each_step(np.pad, b, (W.first, y.shape[1] - W.first - len(b)))
    kernels.matmul_quantized(rows(x), W.codes, y, b if b is None else dense(b), epilogue)
    return real_columns(y, W)


def dequantized(W: Array) -> Array:
    """Returns W as floats. A float matrix is returned unchanged."""
    if not isinstance(W, CompressedWeight):
        return W
    floats = new(len(W), padded_width(W))
    kernels.dequantize(W.codes, floats)
    return real_columns(floats, W)


def multiply_transposed(dy: Array, W: CompressedWeight, dx: Array, epilogue: Any) -> None:
    """dx = dy W^T, in floating point."""
    width = max(BAND // max(len(W), 1) // STRIP, 16) * STRIP
    for start in range(0, max(W.shape[1], 1), width):
        band = slice(start, start + width)
        last_epilogue = epilogue if start + width >= W.shape[1] else None
        kernels.matmul(dy[:, band], dequantized(W[:, band]).T, dx, None, None, 1.0, start > 0, last_epilogue)
