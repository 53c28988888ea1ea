"""The layers that convert an image into the input sequence of a Vision Transformer."""

import math
from typing import Any

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.layers.affine import Affine, Linear, check_affine
from fastseq.layers.base import Layer
from fastseq.layers.helpers import Like, checked_result, copied
from fastseq.layers.tree import AnyLayer


class Patches(Layer):
    """The patch embedding of a Vision Transformer.

    It cuts each image into square patches, from left to right and then from top to bottom, and applies a linear layer
    to each. Unlike the convolutions, it takes images with their channels first, as `ViT` does.

    ::

        patch = pixels[n, :, i * size : (i + 1) * size, j * size : (j + 1) * size]
        y[n, i * (width / size) + j] = patch.ravel() @ W + b

    Parameters
    ----------
    W : array of shape (C * size * size, D)
        The weight matrix, for C channels. This is an array (C, patch row, patch column, D) with its first three axes
        flattened.
    b : array of shape (D,), or None
        The bias.
    size : int
        The side of a patch, in pixels.

    Attributes
    ----------
    product : Affine
        The linear layer that has `W` and `b`. You may replace it with any layer. By default, `add_lora` and `quantize`
        leave it as it is.
    """

    _gathers_weights = True
    kept_layers = ("product",)
    product: Any

    def __init__(self, W: Array, b: Array | None, size: int) -> None:
        self.size = checks.whole_number("size", size, 1)
        check_affine("W", W, "b", b, ("C * size * size", "D"))
        if len(W) % size**2:
            raise ValueError(f"W has shape {W.shape}, but needs {size**2} rows for each channel")
        self.product = Affine(W, b)
        self.train_flg = True

    def forward(self, pixels: ArrayLike) -> Array:
        """Map `pixels` (N, C, height, width) to (N, T, D), where T is the number of patches in an image.

        The height and the width must be multiples of `size`.
        """
        size = self.size
        W = self.product._weights()[0] if isinstance(self.product, Linear) else None
        pixels = checks.floats("pixels", pixels, ("N", "C" if W is None else len(W) // size**2, "H", "W"), W)
        N, C, height, width = pixels.shape
        if height % size or width % size:
            raise ValueError(f"pixels has shape {pixels.shape}, but its sides must be whole patches of {size}")
        rows = height // size
        cols = width // size
        grid = copied(pixels.reshape(N, C, rows, size, cols, size).transpose(0, 2, 4, 1, 3, 5))
        squares = grid.reshape(N, rows * cols, C * size * size)
        out = self.call(self.product, squares)
        self.save_for_backward((grid.shape, pixels.shape))
        return checked_result(self.product, "forward", out, (*squares.shape[:2], "D"), pixels)

    def backward(self, dout: ArrayLike) -> Array:
        """Fill `grads`, and return the gradient of `pixels`, given `dout` (N, T, D)."""
        grid_shape, pixels_shape = self.saved_for_backward()
        dsquares = self.product.backward(dout)
        return dsquares.reshape(grid_shape).transpose(0, 3, 1, 4, 2, 5).reshape(pixels_shape)


class ClassToken(Layer):
    """A layer that puts a learned token at the start of every sequence.

    A Vision Transformer classifies an image from the final hidden state of this token.

    ::

        y[n, 0] = token
        y[n, 1:] = xs[n]

    Parameters
    ----------
    token : array of shape (D,)
        The token's vector, which is a weight.
    """

    def __init__(self, token: Array) -> None:
        checks.weight("token", token, ("D",))
        super().__init__(token=token)

    def forward(self, xs: ArrayLike) -> Array:
        """Map `xs` (N, T, D) to (N, 1 + T, D)."""
        (token,) = self._weights()
        xs = checks.floats("xs", xs, ("N", "T", len(token)), token)
        N, T, D = xs.shape
        out = backend_for(xs).empty((N, 1 + T, D), xs)
        out[:, 0] = token
        out[:, 1:] = xs
        self.save_for_backward(Like.of(out))
        return out

    def backward(self, dout: ArrayLike) -> Array:
        """Fill `grads`, and return the gradient of `xs` (N, T, D), given `dout` (N, 1 + T, D)."""
        dout = self.saved_for_backward().checked("dout", dout)
        (dtoken,) = self._gradients(1)
        if dtoken is not None:
            dtoken[...] = dout[:, 0].sum(axis=0)
        return copied(dout[:, 1:])


class PatchMerging(Layer):
    """A layer that turns each square of neighbouring patches into one token, to shorten an image's sequence.

    The patches of a square are laid side by side, row by row, and a linear layer is applied to them. The first of those
    steps is also called pixel unshuffle, or space to depth.

    Parameters
    ----------
    W : array of shape (size * size * D, H)
        The weight matrix.
    b : array of shape (H,), or None
        The bias.
    size : int
        The side of a square, in patches.

    Attributes
    ----------
    projection : Affine
        The linear layer that has `W` and `b`. You may replace it with any layer.

    Examples
    --------
    >>> patches = np.arange(16.0).reshape(1, 16, 1)  # a grid of 4 by 4
    >>> fastseq.PatchMerging(np.eye(4), None, 2).forward(patches)[0, 1]
    array([2., 3., 6., 7.])
    """

    _gathers_weights = True

    def __init__(self, W: Array, b: Array | None, size: int) -> None:
        self.size = checks.whole_number("size", size, 1)
        check_affine("W", W, "b", b, ("size * size * D", "H"))
        if len(W) % size**2:
            raise ValueError(f"W has shape {W.shape}, but needs the same number of rows for each of {size**2} patches")
        self.projection: AnyLayer = Affine(W, b)
        self.train_flg = True

    def forward(self, xs: ArrayLike) -> Array:
        """Map the patches `xs` (N, T, D) of square images to (N, T / size**2, H)."""
        size = self.size
        W = self.projection._weights()[0] if isinstance(self.projection, Linear) else None
        xs = checks.floats("xs", xs, ("N", "T", "D" if W is None else len(W) // size**2), W)
        N, T, D = xs.shape
        side = math.isqrt(T) // size  # in squares
        if (side * size) ** 2 != T:
            raise ValueError(f"xs has {T} patches, which are not a square grid whose side is a multiple of {size}")
        grid = copied(xs.reshape(N, side, size, side, size * D).swapaxes(2, 3))
        squares = grid.reshape(N, side * side, size * size * D)
        out = self.call(self.projection, squares)
        self.save_for_backward((grid.shape, xs.shape))
        return checked_result(self.projection, "forward", out, (*squares.shape[:2], "H"), xs)

    def backward(self, dout: ArrayLike) -> Array:
        """Fill `grads`, and return the gradient of `xs`, given `dout` (N, T / size**2, H)."""
        grid_shape, xs_shape = self.saved_for_backward()
        dsquares = self.projection.backward(dout)
        return dsquares.reshape(grid_shape).swapaxes(2, 3).reshape(xs_shape)
