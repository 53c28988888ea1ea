import math

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import DROPOUT_BITS, Array, DropoutDraw
from fastseq.backends.devices import array_module
from fastseq.layers.base import Layer


class DropoutLayer(Layer):
    """A layer that draws dropout masks, from its own seed or else from NumPy's global stream."""

    _generator: "np.random.Generator | None" = None  # quoted, since numpy.random is slow to import

    def __init__(self, ratio_name: str, ratio: float, seed: int | None, *params: Array) -> None:
        super().__init__(*params)
        self.dropout_ratio = self._checked_ratio(ratio_name, ratio)
        self.train_flg = True
        if seed is not None:
            self._generator = np.random.default_rng(checks.whole_number("seed", seed, 0))

    def _checked_ratio(self, name: str, ratio: float) -> float:
        return checks.number(name, ratio, 0, 1, below_high=True)

    def _new_mask(self, ratio: float, scale: float) -> DropoutDraw | None:
        if (threshold := int(ratio * 2**DROPOUT_BITS)) == 0:
            return None
        key = np.random.bytes(8) if self._generator is None else self._generator.bytes(8)
        return DropoutDraw(int.from_bytes(key, "little"), threshold, scale)

    def _draw(self, training: bool) -> DropoutDraw | None:
        """A mask that scales up what it keeps; none outside training."""
        ratio = self._checked_ratio("dropout_ratio", self.dropout_ratio)
        return self._new_mask(ratio, 1 / (1 - ratio)) if training else None


class MaskingLayer(DropoutLayer):
    def __init__(self, dropout_ratio: float = 0.5, *, seed: int | None = None) -> None:
        super().__init__("dropout_ratio", dropout_ratio, seed)

    @property
    def mask(self) -> Array | None:
        """What the last forward multiplied by, computed on request."""
        return None if self._saved is None else self.backward(array_module(self._saved[2]).ones(self._saved[1]))

    def _multiply(self, x: Array, draw: DropoutDraw | None) -> Array:
        self._saved = draw, x.shape, backend_for(x).empty((0,), x)
        return _apply(x, draw)

    def backward(self, dout: ArrayLike) -> Array:
        draw, shape, like = self._recall()
        return _apply(checks.floats("dout", dout, shape, like), draw)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dropout_ratio})"


class TimeDropout(MaskingLayer):
    """While `train_flg` is set, zeroes each element with probability `dropout_ratio` and scales up the rest."""

    def forward(self, xs: ArrayLike) -> Array:
        return self._multiply(checks.floats("xs", xs), self._draw(self.train_flg))


class Dropout(MaskingLayer):
    """In training, zeroes each element with probability `dropout_ratio`. Otherwise scales by 1 - `dropout_ratio`."""

    def _checked_ratio(self, name: str, ratio: float) -> float:
        return checks.number(name, ratio, 0, 1)

    def forward(self, x: ArrayLike, train_flg: bool = True) -> Array:
        x, ratio = checks.floats("x", x), self._checked_ratio("dropout_ratio", self.dropout_ratio)
        return self._multiply(x, self._new_mask(ratio, 1.0) if train_flg else DropoutDraw(0, 0, 1 - ratio))


def _apply(x: Array, draw: DropoutDraw | None) -> Array:
    backend = backend_for(x)
    if draw is None:
        copy = backend.empty(x.shape, x)
        copy[...] = x
        return copy
    return backend.dropout(x.reshape(math.prod(x.shape[:-1]), math.prod(x.shape[-1:])), draw).reshape(x.shape)
