"""Dropout. A mask is a hash of a random key and each element's position, so backward recomputes it from the key."""

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import DROPOUT_BITS, Array, DropoutMask
from fastseq.backends.devices import array_module
from fastseq.layers.base import Layer
from fastseq.layers.helpers import Like, as_rows, copied
from fastseq.layers.sequences import Sequences


def dropped(x: Array, mask: DropoutMask | None) -> Array:
    """x with the mask applied. It is a new array, even without a mask."""
    if mask is None:
        return copied(x)
    return backend_for(x).dropout(as_rows(x), mask).reshape(x.shape)


class DropoutLayer(Layer):
    """Samples dropout masks while `train_flg` is set, from its own seed or else from NumPy's global RNG."""

    train_flg = True
    _generator: "np.random.Generator | None" = None  # quoted, since numpy.random is slow to import

    def __init__(self, ratio_name: str, ratio: float, seed: int | None, /, **own_weights: Array) -> None:
        super().__init__(**own_weights)
        self.dropout_ratio = self._checked_ratio(ratio_name, ratio)
        self.train_flg = True
        if seed is not None:
            self._generator = np.random.default_rng(checks.whole_number("seed", seed, 0))

    def _checked_ratio(self, name: str, ratio: float) -> float:
        return checks.number(name, ratio, 0, 1, below_high=True)

    def _sample_mask(self, ratio: float, scale: float) -> DropoutMask | None:
        threshold = int(ratio * 2**DROPOUT_BITS)
        if threshold == 0:
            return None
        key = np.random.bytes(8) if self._generator is None else self._generator.bytes(8)
        return DropoutMask(int.from_bytes(key, "little"), threshold, scale)

    def _new_mask(self) -> DropoutMask | None:
        """A mask that scales up what it keeps, or None outside training."""
        if not self.train_flg or self.dropout_ratio == 0:
            return None
        ratio = self._checked_ratio("dropout_ratio", self.dropout_ratio)
        return self._sample_mask(ratio, 1 / (1 - ratio))


class MaskingLayer(DropoutLayer):
    def __init__(self, dropout_ratio: float = 0.5, *, seed: int | None = None) -> None:
        super().__init__("dropout_ratio", dropout_ratio, seed)

    @property
    def mask(self) -> Array | None:
        """What the last forward multiplied by, computed on request."""
        if self._saved is None:
            return None
        mask, x = self._saved
        return dropped(array_module(x.sample).ones(x.shape, x.sample.dtype), mask)

    def _apply(self, x: Array, mask: DropoutMask | None) -> Array:
        self.save_for_backward((mask, Like.of(x)))
        return dropped(x, mask)

    def backward(self, dout: ArrayLike) -> Array:
        mask, x = self.saved_for_backward()
        return dropped(x.checked("dout", dout), mask)


class TimeDropout(MaskingLayer):
    """While `train_flg` is set, zeroes each element with probability `dropout_ratio` and scales up the rest."""

    uses_cache = True
    replayable = True

    def forward(self, xs: ArrayLike, *, seq: Sequences | None = None) -> Array:
        """Any shape -> the same"""
        return self._apply(checks.floats("xs", xs), self._new_mask())


class Dropout(MaskingLayer):
    """In training, zeroes each element with probability `dropout_ratio`. Otherwise scales by 1 - `dropout_ratio`."""

    uses_cache = True

    def _checked_ratio(self, name: str, ratio: float) -> float:
        return checks.number(name, ratio, 0, 1)

    def forward(self, x: ArrayLike, train_flg: bool = True, *, seq: Sequences | None = None) -> Array:
        """Any shape -> the same. It is training if both this `train_flg` and the layer's are set."""
        x = checks.floats("x", x)
        ratio = self._checked_ratio("dropout_ratio", self.dropout_ratio)
        training = train_flg and self.train_flg
        return self._apply(x, self._sample_mask(ratio, 1.0) if training else DropoutMask(0, 0, 1 - ratio))
