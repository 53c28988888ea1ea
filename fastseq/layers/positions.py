"""Layers that add to each step a vector that says where it is."""

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.backends.devices import on_device_of
from fastseq.layers.base import Layer, as_rows, as_weight, list_entry


def sinusoids(start: int, end: int, width: int) -> Array:
    """(end - start, width), in float64: sines in the even columns and cosines in the odd ones."""
    angles = np.arange(start, end)[:, None] / 10000 ** (np.arange(width) // 2 * 2 / max(width, 1))
    return np.where(np.arange(width) % 2, np.cos(angles), np.sin(angles))


def _plus_rows(x: Array, table: Array, positions: Array) -> Array:
    """Rows (R, D), and their positions on the host."""
    backend = backend_for(x)
    return backend.add_dropped(x, backend.embedding_forward(table, on_device_of(x, positions)), None)


def _steps(xs: Array, start: int) -> Array:
    return np.tile(np.arange(start, start + xs.shape[1]), len(xs))


class SinusoidalPositions(Layer):
    """Adds sin(t / 10000^(2i / D)) to column 2i of xs (N, T, D), and the cosine to the next. t begins at `start`."""

    _table: Array | None = None  # of the first positions, in the float type last used

    def __init__(self) -> None:
        super().__init__()

    def _first(self, count: int, like: Array) -> Array:
        """The vectors of at least `count` positions from 0."""
        table, width = self._table, like.shape[-1]
        if (
            table is None
            or len(table) < count
            or (type(table), table.dtype, table.shape[1]) != (type(like), like.dtype, width)
        ):
            table = self._table = on_device_of(like, sinusoids(0, 1 << count.bit_length(), width).astype(like.dtype))
        return table

    def _forward(self, x: Array, positions: Array) -> Array:
        return _plus_rows(x, self._first(int(positions.max(initial=0)) + 1, x), positions)

    def forward(self, xs: ArrayLike, start: int = 0) -> Array:
        xs, start = checks.floats("xs", xs, ("N", "T", "D")), checks.whole_number("start", start, 0)
        _, T, D = xs.shape
        self._saved = xs.shape, backend_for(xs).empty((0,), xs)
        table = on_device_of(xs, sinusoids(start, start + T, D).astype(xs.dtype)) if start else self._first(T, xs)
        return _plus_rows(as_rows(xs), table, _steps(xs, 0)).reshape(xs.shape)

    def backward(self, dout: ArrayLike) -> Array:
        return checks.floats("dout", dout, *self._recall()).copy()


class LearnedPositions(Layer):
    """Adds row `start` + t of W (max_len, D) to step t of xs (N, T, D)."""

    W = list_entry("params", 0)

    def __init__(self, W: Array) -> None:
        super().__init__(W)

    def _check_weights(self) -> list[Array]:
        return [as_weight("W", self.params[0], ("max_len", "D"))]

    def _forward(self, x: Array, positions: Array) -> Array:
        (W,) = self._weights()
        self._saved = W, positions, x.shape
        return _plus_rows(x, W, positions)

    def _backward(self, dx: Array) -> None:
        W, positions, _ = self._recall()
        backend_for(W).embedding_backward(on_device_of(W, positions), dx, *self._checked_grads([W]))

    def forward(self, xs: ArrayLike, start: int = 0) -> Array:
        (W,) = self._weights()
        xs, start = checks.floats("xs", xs, ("N", "T", W.shape[1]), W), checks.whole_number("start", start, 0)
        if (end := start + xs.shape[1]) > len(W):
            raise ValueError(f"xs reaches position {end - 1}, but W has rows for only {len(W)} positions")
        out = self._forward(as_rows(xs), _steps(xs, start))
        self._saved = *self._saved[:-1], xs.shape
        return out.reshape(xs.shape)

    def backward(self, dout: ArrayLike) -> Array:
        W, _, shape = self._recall()
        dout = checks.floats("dout", dout, shape, W)
        self._backward(as_rows(dout))
        return dout.copy()
