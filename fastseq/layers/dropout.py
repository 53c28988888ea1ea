import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import DROPOUT_BITS, Array, DropoutDraw
from fastseq.backends.devices import array_module
from fastseq.layers.base import Layer, Like, copied
from fastseq.layers.protocol.calling import fusable
from fastseq.layers.sequences import Sequences


class DropoutLayer(Layer):
    """Draws dropout masks while `train_flg` is set, from its own seed or else from NumPy's global stream."""

    train_flg: bool
    _generator: "np.random.Generator | None" = None  # quoted, since numpy.random is slow to import

    def __init__(self, ratio_name: str, ratio: float, seed: int | None) -> None:
        super().__init__()
        self.dropout_ratio = self._checked_ratio(ratio_name, ratio)
        self.train_flg = True
        if seed is not None:
            self._generator = np.random.default_rng(checks.whole_number("seed", seed, 0))

    def _checked_ratio(self, name: str, ratio: float) -> float:
        return checks.number(name, ratio, 0, 1, below_high=True)

    def _new_mask(self, ratio: float, scale: float) -> DropoutDraw | None:
        threshold = int(ratio * 2**DROPOUT_BITS)
        if threshold == 0:
            return None
        key = np.random.bytes(8) if self._generator is None else self._generator.bytes(8)
        return DropoutDraw(int.from_bytes(key, "little"), threshold, scale)

    def _draw(self) -> DropoutDraw | None:
        """A mask that scales up what it keeps; none outside training."""
        if not self.train_flg:
            return None
        ratio = self._checked_ratio("dropout_ratio", self.dropout_ratio)
        return self._new_mask(ratio, 1 / (1 - ratio))


class Masking(NamedTuple):
    draw: DropoutDraw | None
    x: Like


class MaskingLayer(DropoutLayer):
    uses_cache = True

    def __init__(self, dropout_ratio: float = 0.5, *, seed: int | None = None) -> None:
        super().__init__("dropout_ratio", dropout_ratio, seed)

    @property
    def mask(self) -> Array | None:
        """What the last forward multiplied by, computed on request."""
        saved: Masking | None = self._saved
        return None if saved is None else self.backward(array_module(saved.x.sample).ones(saved.x.shape))

    def _multiply(self, x: Array, draw: DropoutDraw | None) -> Array:
        self._keep(Masking(draw, Like.of(x)))
        return dropped(x, draw)

    @fusable
    def backward(self, dout: ArrayLike) -> Array:
        saved: Masking = self._recall()
        return dropped(saved.x.checked("dout", dout), saved.draw)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dropout_ratio})"


class TimeDropout(MaskingLayer):
    """While `train_flg` is set, zeroes each element with probability `dropout_ratio` and scales up the rest."""

    @fusable
    def forward(self, xs: ArrayLike, *, seq: Sequences | None = None) -> Array:
        """Any shape -> the same"""
        return self._multiply(checks.floats("xs", xs), self._draw())


class Dropout(MaskingLayer):
    """In training, zeroes each element with probability `dropout_ratio`. Otherwise scales by 1 - `dropout_ratio`."""

    def _checked_ratio(self, name: str, ratio: float) -> float:
        return checks.number(name, ratio, 0, 1)

    def forward(self, x: ArrayLike, train_flg: bool = True, *, seq: Sequences | None = None) -> Array:
        """Any shape -> the same. It is training if both this `train_flg` and the layer's are set."""
        x = checks.floats("x", x)
        ratio = self._checked_ratio("dropout_ratio", self.dropout_ratio)
        training = train_flg and self.train_flg
        return self._multiply(x, self._new_mask(ratio, 1.0) if training else DropoutDraw(0, 0, 1 - ratio))


def dropped(x: Array, draw: DropoutDraw | None) -> Array:
    """A new array, even if nothing is drawn."""
    if draw is None:
        return copied(x)
    rows = x.reshape(math.prod(x.shape[:-1]), math.prod(x.shape[-1:]))
    return backend_for(x).dropout(rows, draw).reshape(x.shape)
