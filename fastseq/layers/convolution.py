"""Layers that slide a window over steps or pixels. Channels come last, as features do in every other layer."""

import math
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.compressed import CompressedWeight
from fastseq.backends.contract import POINT, Activation, Array, Slide, Window
from fastseq.layers.activation import ACTIVATIONS
from fastseq.layers.affine import Affine, Linear, check_affine
from fastseq.layers.base import Layer
from fastseq.layers.declarations import fuses
from fastseq.layers.helpers import Like, as_rows, bias_of, checked_result, copied
from fastseq.layers.modes import saves_for_backward

LARGEST_WINDOW = 4096  # in size, stride or padding


class SlidingLayer(Layer):
    def _set_slide(self, size: int, stride: int, padding: int) -> None:
        self.size = size
        self.stride = stride
        self.padding = padding
        self._slide()

    def _slide(self) -> Slide:
        size = checks.whole_number("size", self.size, 1, LARGEST_WINDOW)
        stride = checks.whole_number("stride", self.stride, 1, LARGEST_WINDOW)
        return Slide(size, stride, checks.whole_number("padding", self.padding, 0, size - 1))

    def _window(self) -> Window:
        return Window(self._slide(), self._slide())

    def _check_room(self, x: Array) -> None:
        least = max(self.size - 2 * self.padding, 1)
        if min(x.shape[1:-1]) < least:
            raise ValueError(f"x has shape {x.shape}, but the window needs {least} at least along each middle axis")


class ConvolutionPass(NamedTuple):
    window: Window
    images: tuple[int, ...]  # the input's shape, as (N, H, W, C)
    x: Like
    out: Like
    total: Array | None  # what the activation was applied to, as rows
    activation: Activation | None
    has_shortcut: bool


class Convolution(SlidingLayer):
    """Its `product` is an `Affine`, which gets one row for each position of the window. Any layer may replace it."""

    _axes: tuple[str, ...]  # of an input, before its channels
    _gathers_weights = True
    kept_layers = ("product",)
    product: Any

    def __init__(
        self,
        W: Array,
        b: Array | None,
        size: int,
        stride: int = 1,
        padding: int = 0,
        activation: Activation | None = None,
    ) -> None:
        self._set_slide(size, stride, padding)
        check_affine("W", W, "b", b, ("cells * C", "F"))
        cells = self._window().cells
        if len(W) % cells:
            raise ValueError(f"W has shape {W.shape}, but needs a row for each channel of the window's {cells} cells")
        self.product = Affine(W, b)
        self.activation = None if activation is None else checks.choice("activation", activation, ACTIVATIONS)
        self.train_flg = True

    def _input(self, x: ArrayLike, window: Window) -> Array:
        W = self.product._weights()[0] if isinstance(self.product, Linear) else None
        x = checks.floats("x", x, (*self._axes, "C" if W is None else len(W) // window.cells), W)
        self._check_room(x)
        return x

    def _can_fuse(self) -> bool:
        """If so, the unfolded windows are never held in memory all at once."""
        is_plain = fuses(self.product, "activation") and type(self.product._weights()[0]) is not CompressedWeight
        return is_plain and not saves_for_backward()

    def forward(self, x: ArrayLike, shortcut: ArrayLike | None = None) -> Array:
        """-> activation(each window W + b + shortcut). A `shortcut`, as in a ResNet, has the shape of the result."""
        window = self._window()
        x = self._input(x, window)
        images = x if x.ndim == 4 else x[:, None]
        grid = window.grid(images.shape)
        grid_shape = grid if x.ndim == 4 else grid[::2]
        if shortcut is not None:
            width = self.product._weights()[0].shape[1] if isinstance(self.product, Linear) else "F"
            shortcut = as_rows(checks.floats("shortcut", shortcut, (*grid_shape, width), x))
        activation = None if self.activation is None else checks.choice("activation", self.activation, ACTIVATIONS)
        backend = backend_for(x)
        if self._can_fuse():
            weights = self.product._weights()
            self.save_for_backward(None)
            y = backend.convolve(images, weights[0], bias_of(weights), window, activation, shortcut)
            return y.reshape(*grid_shape, y.shape[1])

        rows = as_rows(images) if window == POINT else backend.unfold(images, window)
        total = checked_result(self.product, "forward", self.call(self.product, rows), (len(rows), "F"), x)
        if shortcut is not None:
            total = backend.add_dropped(total, checks.floats("shortcut", shortcut, total.shape), None)
        y = total if activation is None else backend.activate(total.reshape(-1), activation)
        y = y.reshape(*grid_shape, total.shape[1])
        kept = None if activation is None else total
        last = ConvolutionPass(window, images.shape, Like.of(x), Like.of(y), kept, activation, shortcut is not None)
        self.save_for_backward(last)
        return y

    def backward(self, dout: ArrayLike) -> Any:
        """-> dx, or dx and dshortcut if there was a shortcut"""
        last: ConvolutionPass = self.saved_for_backward()
        dtotal = last.out.checked("dout", dout)
        backend = backend_for(dtotal)
        if last.total is not None and last.activation is not None:
            dflat = backend.activate_backward(last.total.reshape(-1), dtotal.reshape(-1), last.activation)
            dtotal = dflat.reshape(dtotal.shape)
        shape = math.prod(dtotal.shape[:-1]), last.window.cells * last.images[3]
        drows = checked_result(self.product, "backward", self.product.backward(as_rows(dtotal)), shape, dtotal)
        dx = drows if last.window == POINT else backend.fold(drows, last.images, last.window)
        dx = dx.reshape(last.x.shape)
        if not last.has_shortcut:
            return dx
        return dx, copied(dtotal) if last.total is None else dtotal


class Convolution1D(Convolution):
    """(N, T, C) -> (N, T', F), where T' = (T + 2 padding - size) // stride + 1. The padding is zeros.

    W is (size * C, F), and its rows go by step and then by channel. b is (F,) or None. The activations are those of
    `FeedForward`.
    """

    _axes = "N", "T"

    def _window(self) -> Window:
        return Window(POINT.down, self._slide())


class Convolution2D(Convolution):
    """(N, H, W, C) -> (N, H', W', F): `Convolution1D`, along both axes.

    W is (size * size * C, F), and its rows go by the window's row, then its column, then the channel.
    """

    _axes = "N", "H", "W"


class MaxPooling2D(SlidingLayer):
    """The greatest of each channel in each window. The stride is the size by default, and padding never wins."""

    def __init__(self, size: int, stride: int | None = None, padding: int = 0) -> None:
        self._set_slide(size, size if stride is None else stride, padding)

    def forward(self, x: ArrayLike) -> Array:
        """(N, H, W, C) -> (N, H', W', C), where H' = (H + 2 padding - size) // stride + 1"""
        window = self._window()
        x = checks.floats("x", x, ("N", "H", "W", "C"))
        self._check_room(x)
        self.save_for_backward((x, window))
        return backend_for(x).max_pool(x, window)

    def backward(self, dout: ArrayLike) -> Array:
        """Of equal pixels, the first gets the gradient."""
        x, window = self.saved_for_backward()
        dout = checks.floats("dout", dout, (*window.grid(x.shape), x.shape[3]), x)
        return backend_for(dout).max_pool_backward(x, dout, window)
