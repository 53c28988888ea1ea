"""Multiplication by a compressed matrix (D, H). The kernels work on whole strips of its columns."""

from typing import Any

import numpy as np

from fastseq.backends.compressed import STRIP, Bfloat16Codes, CompressedWeight
from fastseq.backends.contract import Array
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu.arrays import dense, new, rows
from fastseq.backends.tape import each_step

BAND = 1 << 21  # the number of weights that backward dequantises at a time


def padded_width(W: CompressedWeight) -> int:
    if W.is_transposed:
        raise ValueError("a compressed matrix cannot be multiplied by when it is transposed; use W.astype(np.float32)")
    return len(W.codes.words) * STRIP


def real_columns(padded: Array, W: CompressedWeight) -> Array:
    return padded if padded.shape[1] == W.shape[1] else padded[:, W.first : W.first + W.shape[1]]


def multiplied(x: Array, W: CompressedWeight, b: Array | None, epilogue: Any = None) -> Array:
    y = new(len(x), padded_width(W))
    if b is not None and len(b) < y.shape[1]:
        b = each_step(np.pad, b, (W.first, y.shape[1] - W.first - len(b)))
    kernel = kernels.matmul_bfloat16 if isinstance(W.codes, Bfloat16Codes) else kernels.matmul_quantized
    kernel(rows(x), W.codes, y, b if b is None else dense(b), epilogue)
    return real_columns(y, W)


def _dequantized(W: CompressedWeight) -> Array:
    floats = new(len(W), padded_width(W))
    kernels.dequantize(W.codes, floats)
    return real_columns(floats, W)


def multiply_transposed(dy: Array, W: CompressedWeight, dx: Array, epilogue: Any) -> None:
    """dx = dy W^T, in floating point."""
    if isinstance(W.codes, Bfloat16Codes):
        dy = np.pad(dy, [(0, 0), (W.first, 0)]) if W.first else dy
        kernels.matmul_bfloat16(rows(dy), W.codes, dx, None, epilogue, True)
        return
    width = max(BAND // max(len(W), 1) // STRIP, 16) * STRIP
    for start in range(0, max(W.shape[1], 1), width):
        band = slice(start, start + width)
        last_epilogue = epilogue if start + width >= W.shape[1] else None
        kernels.matmul(dy[:, band], _dequantized(W[:, band]).T, dx, None, None, 1.0, start > 0, last_epilogue)
