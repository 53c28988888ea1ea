"""Ops on a window that slides over images (N, H, W, C)."""

import itertools
import math

from fastseq.backends.contract import Activation, Array, Window
from fastseq.backends.devices import array_module
from fastseq.backends.reference.affine import affine_forward
from fastseq.backends.reference.elementwise import activate


def _border(like: Array, shape: tuple[int, ...], window: Window, value: float) -> Array:
    """Returns images filled with one value, with room for the padding."""
    N, H, W, C = shape
    padded = N, H + 2 * window.down.padding, W + 2 * window.across.padding, C
    return array_module(like).full(padded, value, like.dtype)


def _inside(padded: Array, window: Window) -> Array:
    top = window.down.padding
    left = window.across.padding
    return padded[:, top : padded.shape[1] - top, left : padded.shape[2] - left]


def _padded(x: Array, window: Window, value: float) -> Array:
    padded = _border(x, x.shape, window, value)
    _inside(padded, window)[...] = x
    return padded


def _cells(padded: Array, window: Window) -> list[Array]:
    """Returns, for each cell of the window, a view (N, H', W', C) of the pixels that it passes over."""
    down, across = window
    rows = padded.shape[1] - down.size + 1
    cols = padded.shape[2] - across.size + 1
    corners = itertools.product(range(down.size), range(across.size))
    return [padded[:, i : i + rows : down.stride, j : j + cols : across.stride] for i, j in corners]


def unfold(x: Array, window: Window) -> Array:
    windows = array_module(x).concatenate(_cells(_padded(x, window, 0), window), axis=3)
    return windows.reshape(math.prod(windows.shape[:3]), windows.shape[3])


def fold(rows: Array, shape: tuple[int, ...], window: Window) -> Array:
    padded = _border(rows, shape, window, 0)
    C = shape[3]
    for i, cell in enumerate(_cells(padded, window)):
        cell += rows[:, i * C : (i + 1) * C].reshape(cell.shape)
    return _inside(padded, window).copy()


def convolve(
    x: Array, W: Array, b: Array | None, window: Window, activation: Activation | None, shortcut: Array | None
) -> Array:
    y = affine_forward(unfold(x, window), W, b)
    y = y if shortcut is None else y + shortcut
    return y if activation is None else activate(y, activation)


def max_pool(x: Array, window: Window) -> Array:
    first, *others = _cells(_padded(x, window, -math.inf), window)
    greatest = first.copy()
    for cell in others:
        greatest = array_module(x).maximum(greatest, cell)
    return greatest


def max_pool_backward(x: Array, dy: Array, window: Window) -> Array:
    greatest = max_pool(x, window)
    dpadded = _border(x, x.shape, window, 0)
    for cell, dcell in zip(_cells(_padded(x, window, -math.inf), window), _cells(dpadded, window), strict=True):
        share = array_module(x).where(cell == greatest, dy, 0)
        dcell += share
        dy = dy - share  # if pixels tie, only the first gets the gradient
    return _inside(dpadded, window).copy()
