"""The layers that turn an image into the sequence that a Vision Transformer reads."""

from typing import Any

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.layers.affine import Affine, Linear, check_affine
from fastseq.layers.base import Layer
from fastseq.layers.helpers import Like, checked_result, copied


class Patches(Layer):
    """Cuts images into squares of `size`, row by row, and gives each square to its `product`, an `Affine`.

    W is (C * size * size, D), and its rows go by channel, then by a square's row and column. b is (D,) or None.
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
        """(N, C, H, W) -> (N, H / size * W / size, D)"""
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
        grid_shape, pixels_shape = self.saved_for_backward()
        dsquares = self.product.backward(dout)
        return dsquares.reshape(grid_shape).transpose(0, 3, 1, 4, 2, 5).reshape(pixels_shape)


class ClassToken(Layer):
    """Puts one learned step, `token` (D,), before every sequence. Its final hidden state can summarise the sequence."""

    def __init__(self, token: Array) -> None:
        checks.weight("token", token, ("D",))
        super().__init__(token=token)

    def forward(self, xs: ArrayLike) -> Array:
        """(N, T, D) -> (N, 1 + T, D)"""
        (token,) = self._weights()
        xs = checks.floats("xs", xs, ("N", "T", len(token)), token)
        N, T, D = xs.shape
        out = backend_for(xs).empty((N, 1 + T, D), xs)
        out[:, 0] = token
        out[:, 1:] = xs
        self.save_for_backward(Like.of(out))
        return out

    def backward(self, dout: ArrayLike) -> Array:
        dout = self.saved_for_backward().checked("dout", dout)
        (dtoken,) = self._gradients(1)
        if dtoken is not None:
            dtoken[...] = dout[:, 0].sum(axis=0)
        return copied(dout[:, 1:])
