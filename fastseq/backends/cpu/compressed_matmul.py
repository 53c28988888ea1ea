"""Multiplication by a compressed matrix (D, H). The kernels work on whole strips of its columns."""

import numpy as np

from fastseq.backends.compressed import GROUP_DEPTHS, STRIP, Bfloat16Codes, Codes, CompressedWeight
from fastseq.backends.contract import Array
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu.arrays import dense, new, rows
from fastseq.backends.cpu.epilogue import Epilogue
from fastseq.backends.tape import each_step

BAND = 1 << 21  # the number of weights that the output loss dequantises at a time


def padded_width(W: CompressedWeight) -> int:
    if W.is_transposed:
        raise ValueError("a compressed matrix cannot be multiplied by when it is transposed; use W.astype(np.float32)")
    return len(W.codes.words) * STRIP


def real_columns(padded: Array, W: CompressedWeight) -> Array:
    return padded if padded.shape[1] == W.shape[1] else padded[:, W.first : W.first + W.shape[1]]


def multiplied(x: Array, W: CompressedWeight, b: Array | None, epilogue: Epilogue | None = None) -> Array:
    y = new(len(x), padded_width(W))
    if b is not None and len(b) < y.shape[1]:
        b = each_step(np.pad, b, (W.first, y.shape[1] - W.first - len(b)))
    kernel = kernels.matmul_bfloat16 if isinstance(W.codes, Bfloat16Codes) else kernels.matmul_quantized
    kernel(rows(x), W.codes, y, b if b is None else dense(b), epilogue)
    return real_columns(y, W)


def _in_int8_transposed(W: CompressedWeight) -> CompressedWeight:
    """W's scales change along H, and an integer sum over H needs them constant. So its rows are rounded again."""
    D, H = W.shape
    strips = -(-D // STRIP)
    groups = -(-H // GROUP_DEPTHS[8])
    words = new(strips, groups, GROUP_DEPTHS[8] // 4, STRIP).view(np.uint32)
    codes = Codes(8, H, words, new(strips, groups, STRIP))
    kernels.transpose_quantized(W.codes, W.first, codes)
    return CompressedWeight(codes, D)


def input_gradient(dy: Array, W: CompressedWeight, epilogue: Epilogue | None) -> Array:
    """Returns dy W^T. With a quantised W, both sides are rounded to int8."""
    if isinstance(W.codes, Bfloat16Codes):
        return _times_bfloat16_transposed(dy, W, epilogue)
    if epilogue is not None and epilogue.slopes is not None and len(W) % STRIP:
        epilogue = epilogue._replace(slopes=np.pad(epilogue.slopes, [(0, 0), (0, -len(W) % STRIP)]))
    return multiplied(dy, _in_int8_transposed(W), None, epilogue)


def _times_bfloat16_transposed(dy: Array, W: CompressedWeight, epilogue: Epilogue | None) -> Array:
    dx = new(len(dy), len(W))
    dy = np.pad(dy, [(0, 0), (W.first, 0)]) if W.first else dy
    kernels.matmul_bfloat16(rows(dy), W.codes, dx, None, epilogue, True)
    return dx


def _dequantized(W: CompressedWeight) -> Array:
    floats = new(len(W), padded_width(W))
    kernels.dequantize(W.codes, floats)
    return real_columns(floats, W)


def unrounded_input_gradient(dy: Array, W: CompressedWeight) -> Array:
    """Returns dy W^T in floating point."""
    if isinstance(W.codes, Bfloat16Codes):
        return _times_bfloat16_transposed(dy, W, None)
    dx = new(len(dy), len(W))
    width = max(BAND // max(len(W), 1) // STRIP, 16) * STRIP
    for start in range(0, max(W.shape[1], 1), width):
        band = slice(start, start + width)
        kernels.matmul(dy[:, band], _dequantized(W[:, band]).T, dx, accumulate=start > 0)
    return dx
