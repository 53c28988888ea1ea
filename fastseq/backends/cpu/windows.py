"""A convolution is a matmul whose input rows hold the pixels under each position of the window (im2col)."""

import math

from fastseq.backends.contract import POINT, Activation, Array, Window
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu.arrays import dense, matrix, new, rows
from fastseq.backends.cpu.epilogue import Epilogue
from fastseq.backends.cpu.packing import packed_copy

BAND = 1 << 20  # floats that are unfolded at a time, and multiplied while they are in cache
FEWEST_BAND_ROWS = 1024  # since each band packs the weights again


def unfold(x: Array, window: Window) -> Array:
    positions = math.prod(window.grid(x.shape))
    unfolded = new(positions, window.cells * x.shape[3])
    kernels.unfold(dense(x), window, 0, unfolded)
    return unfolded


def fold(rows: Array, shape: tuple[int, ...], window: Window) -> Array:
    x = new(*shape)
    kernels.fold(dense(rows), window, x)
    return x


def convolve(
    x: Array, W: Array, b: Array | None, window: Window, activation: Activation | None, shortcut: Array | None
) -> Array:
    x = dense(x)
    W = matrix(W)
    bias = None if b is None else dense(b)
    positions = math.prod(window.grid(x.shape))
    y = new(positions, W.shape[1])
    bands = 1 if window == POINT else max(min(positions * len(W) // BAND, positions // FEWEST_BAND_ROWS), 1)
    height = max(-(-positions // bands), 1)
    buffer = x.reshape(positions, len(W)) if window == POINT else new(height, len(W))
    for first in range(0, max(positions, 1), height):
        band = slice(first, first + height)
        unfolded = buffer[: len(y[band])]
        if window != POINT:
            kernels.unfold(x, window, first, unfolded)
        added = None if shortcut is None else rows(shortcut[band])
        epilogue = None if activation is None else Epilogue(activation, False, None, added)
        kernels.matmul(unfolded, W, y[band], bias, None, 1.0, False, epilogue, packed_copy(W))
    if shortcut is not None and activation is None:
        y += shortcut
    return y


def max_pool(x: Array, window: Window) -> Array:
    out = new(*window.grid(x.shape), x.shape[3])
    kernels.max_pool(dense(x), window, out)
    return out
