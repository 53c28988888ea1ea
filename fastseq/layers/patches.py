"""From a picture to a sequence, as a Vision Transformer reads it."""

from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.layers.affine import Affine, ProductLayer, check_affine
from fastseq.layers.base import Layer, Like, as_weight, copied
from fastseq.layers.protocol.calling import result_of, run


class Grid(NamedTuple):
    """A batch of patches, by axis."""

    batch: int
    rows: int
    cols: int
    channels: int
    patch_height: int
    patch_width: int


class PatchPass(NamedTuple):
    grid: Grid
    pixels: Like


class Patches(Layer):
    """Cuts pictures into squares of `size`, row by row, and gives each square to its `product`, an `Affine`.

    W is (C * size * size, D), and its rows go by channel, then by a square's row and column. b is (D,) or None.
    """

    product: Any

    def __init__(self, W: Array, b: Array | None, size: int) -> None:
        super().__init__()
        self.size = checks.whole_number("size", size, 1)
        check_affine("W", W, "b", b, ("C * size * size", "D"))
        if len(W) % size**2:
            raise ValueError(f"W has shape {W.shape}, but needs {size**2} rows for each channel")
        self.product = Affine(W, b)
        self.train_flg = True

    def forward(self, pixels: ArrayLike) -> Array:
        """(N, C, H, W) -> (N, H / size * W / size, D)"""
        size = self.size
        W = self.product._weights()[0] if isinstance(self.product, ProductLayer) else None
        pixels = checks.floats("pixels", pixels, ("N", "C" if W is None else len(W) // size**2, "H", "W"), W)
        N, C, height, width = pixels.shape
        if height % size or width % size:
            raise ValueError(f"pixels has shape {pixels.shape}, but its sides must be whole patches of {size}")
        grid = Grid(N, height // size, width // size, C, size, size)
        squares = copied(pixels.reshape(N, C, grid.rows, size, grid.cols, size).transpose(0, 2, 4, 1, 3, 5))
        squares = squares.reshape(N, grid.rows * grid.cols, C * size * size)
        out = run(self.product, squares, None, self.train_flg)
        self._keep(PatchPass(grid, Like.of(pixels)), [self.product])
        return result_of(self.product, "forward", out, (*squares.shape[:2], "D"), pixels)

    def backward(self, dout: ArrayLike) -> Array:
        last: PatchPass = self._recall(parts_now=[self.product])
        dsquares = self.product.backward(dout)
        return dsquares.reshape(last.grid).transpose(0, 3, 1, 4, 2, 5).reshape(last.pixels.shape)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.product}, size={self.size})"


class ClassToken(Layer):
    """Puts one learned step, `token` (D,), before every sequence. Its last state can stand for the whole."""

    def __init__(self, token: Array) -> None:
        checks.weight("token", token)
        super().__init__(token=token)

    def _check_weights(self) -> list[Array]:
        return [as_weight("token", self._own_params[0], ("D",))]

    def forward(self, xs: ArrayLike) -> Array:
        """(N, T, D) -> (N, 1 + T, D)"""
        (token,) = self._weights()
        xs = checks.floats("xs", xs, ("N", "T", len(token)), token)
        N, T, D = xs.shape
        out = backend_for(xs).empty((N, 1 + T, D), xs)
        out[:, 0] = token
        out[:, 1:] = xs
        self._keep(Like.of(out))
        return out

    def backward(self, dout: ArrayLike) -> Array:
        dout = self._recall().checked("dout", dout)
        (dtoken,) = self._gradients(self._weights())
        if dtoken is not None:
            dtoken[...] = dout[:, 0].sum(axis=0)
        return copied(dout[:, 1:])
