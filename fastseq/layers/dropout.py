import math

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import DROPOUT_BITS, Array, DropoutDraw
from fastseq.layers.base import Layer


class DropoutLayer(Layer):
    """A layer that draws dropout masks, from its own seed or else from NumPy's global stream."""

    def __init__(self, ratio_name: str, ratio: float, seed: int | None) -> None:
        super().__init__()
        self.dropout_ratio = checks.number(ratio_name, ratio, 0, 1, below_high=True)
        self.train_flg = True
        self._generator = None if seed is None else np.random.default_rng(checks.whole_number("seed", seed, 0))

    def _draw(self) -> DropoutDraw | None:
        ratio = checks.number("dropout_ratio", self.dropout_ratio, 0, 1, below_high=True)
        threshold = int(ratio * 2**DROPOUT_BITS)
        if not self.train_flg or threshold == 0:
            return None
        key = np.random.bytes(8) if self._generator is None else self._generator.bytes(8)
        return DropoutDraw(int.from_bytes(key, "little"), threshold, 1 / (1 - ratio))


class TimeDropout(DropoutLayer):
    """While `train_flg` is set, zeroes each element with probability `dropout_ratio` and scales up the rest."""

    def __init__(self, dropout_ratio: float = 0.5, *, seed: int | None = None) -> None:
        super().__init__("dropout_ratio", dropout_ratio, seed)

    def forward(self, xs: ArrayLike) -> Array:
        xs = checks.floats("xs", xs)
        draw = self._draw()
        self._saved = draw, xs.shape, backend_for(xs).empty((0,), xs)
        return _apply(xs, draw)

    def backward(self, dout: ArrayLike) -> Array:
        draw, shape, like = self._recall()
        return _apply(checks.floats("dout", dout, shape, like), draw)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dropout_ratio})"


def _apply(x: Array, draw: DropoutDraw | None) -> Array:
    backend = backend_for(x)
    if draw is None:
        copy = backend.empty(x.shape, x)
        copy[...] = x
        return copy
    return backend.dropout(x.reshape(math.prod(x.shape[:-1]), math.prod(x.shape[-1:])), draw).reshape(x.shape)
