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
    """The base class of convolutions. Each window is flattened and passed to `product`, which may be any layer."""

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
        """Return whether the fused kernel can run, which never has all the flattened windows in memory at once."""
        is_plain = fuses(self.product, "activation") and type(self.product._weights()[0]) is not CompressedWeight
        return is_plain and not saves_for_backward()

    def forward(self, x: ArrayLike, shortcut: ArrayLike | None = None) -> Array:
        """Convolve `x`, add `shortcut`, and apply the activation.

        Parameters
        ----------
        x : array of shape (N, T, C) in 1-D, or (N, height, width, C) in 2-D
        shortcut : array of the output's shape, optional
            A residual connection, as in a ResNet. It is added before the activation.

        Returns
        -------
        array of shape (N, T_out, F) in 1-D, or (N, height_out, width_out, F) in 2-D
        """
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
        """Fill `grads`, and return the gradient of `x`, given `dout` of the output's shape.

        If `forward` was given a `shortcut`, the result is ``(dx, dshortcut)``.
        """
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
    """A convolution over time steps.

    It maps (N, T, C) to (N, T_out, F), where C and F are the numbers of input and output channels. Channels come last.

    ::

        window = padded_x[n, t * stride : t * stride + size]
        y[n, t] = activation(window.ravel() @ W + b + shortcut[n, t])
        T_out = (T + 2 * padding - size) // stride + 1

    Parameters
    ----------
    W : array of shape (size * C, F)
        The filters. This is an array (size, C, F) with its first two axes flattened.
    b : array of shape (F,), or None
        The bias.
    size : int
        The length of the window, from 1 to 4096.
    stride : int, default 1
        The distance between windows, from 1 to 4096.
    padding : int, default 0
        The number of zeros added on each side. It must be less than `size`.
    activation : {"relu", "gelu", "gelu_tanh", "swish"}, optional
        The activation. By default there is none.

    Attributes
    ----------
    product : Affine
        The linear layer that has `W` and `b`, and is applied to each flattened window. You may replace it with any
        layer. By default, `add_lora` and `quantize` leave it as it is.
    """

    _axes = "N", "T"

    def _window(self) -> Window:
        return Window(POINT.down, self._slide())


class Convolution2D(Convolution):
    """A convolution over images.

    It maps (N, height, width, C) to (N, height_out, width_out, F), where C and F are the numbers of input and output
    channels. Channels come last. The window is square, and the stride and padding apply to both axes.

    ::

        window = padded_x[n, i * stride : i * stride + size, j * stride : j * stride + size]
        y[n, i, j] = activation(window.ravel() @ W + b + shortcut[n, i, j])
        height_out = (height + 2 * padding - size) // stride + 1, and likewise width_out

    Parameters
    ----------
    W : array of shape (size * size * C, F)
        The filters. This is an array (window row, window column, C, F) with its first three axes flattened.
    b : array of shape (F,), or None
        The bias.
    size : int
        The length of the window, from 1 to 4096.
    stride : int, default 1
        The distance between windows, from 1 to 4096.
    padding : int, default 0
        The number of zeros added on each side. It must be less than `size`.
    activation : {"relu", "gelu", "gelu_tanh", "swish"}, optional
        The activation. By default there is none.

    Attributes
    ----------
    product : Affine
        The linear layer that has `W` and `b`, and is applied to each flattened window. You may replace it with any
        layer. By default, `add_lora` and `quantize` leave it as it is.
    """

    _axes = "N", "H", "W"


class MaxPooling2D(SlidingLayer):
    """Max pooling over images.

    It takes the largest value of each channel in each square window. Channels come last.

    ::

        y[n, i, j, c] = max(padded_x[n, i * stride : i * stride + size, j * stride : j * stride + size, c])
        height_out = (height + 2 * padding - size) // stride + 1, and likewise width_out

    Parameters
    ----------
    size : int
        The side of the window, from 1 to 4096.
    stride : int, optional
        The distance between windows, from 1 to 4096. The default is `size`.
    padding : int, default 0
        The number of pixels added on each side. It must be less than `size`. Padding is never chosen as the maximum.
    """

    def __init__(self, size: int, stride: int | None = None, padding: int = 0) -> None:
        self._set_slide(size, size if stride is None else stride, padding)

    def forward(self, x: ArrayLike) -> Array:
        """Map `x` (N, height, width, C) to (N, height_out, width_out, C)."""
        window = self._window()
        x = checks.floats("x", x, ("N", "H", "W", "C"))
        self._check_room(x)
        self.save_for_backward((x, window))
        return backend_for(x).max_pool(x, window)

    def backward(self, dout: ArrayLike) -> Array:
        """Return the gradient of `x`, given `dout` of the output's shape.

        If several pixels in a window share the maximum, the first gets the gradient.
        """
        x, window = self.saved_for_backward()
        dout = checks.floats("dout", dout, (*window.grid(x.shape), x.shape[3]), x)
        return backend_for(dout).max_pool_backward(x, dout, window)
