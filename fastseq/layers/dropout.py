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
    """Return `x` with the mask applied. The result is a new array, even without a mask."""
    if mask is None:
        return copied(x)
    return backend_for(x).dropout(as_rows(x), mask).reshape(x.shape)


class DropoutLayer(Layer):
    """The base class of layers with dropout. Masks are sampled from its own seed, or else from NumPy's global RNG."""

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
        """Return a mask that scales up what it keeps, or None outside training."""
        if not self.train_flg or self.dropout_ratio == 0:
            return None
        ratio = self._checked_ratio("dropout_ratio", self.dropout_ratio)
        return self._sample_mask(ratio, 1 / (1 - ratio))


class MaskingLayer(DropoutLayer):
    def __init__(self, dropout_ratio: float = 0.5, *, seed: int | None = None) -> None:
        super().__init__("dropout_ratio", dropout_ratio, seed)

    @property
    def mask(self) -> Array | None:
        """The array that the last `forward` multiplied its input by, or None if nothing was saved.

        It is computed each time it is read.
        """
        if self._saved is None:
            return None
        mask, x = self._saved
        return dropped(array_module(x.sample).ones(x.shape, x.sample.dtype), mask)

    def _apply(self, x: Array, mask: DropoutMask | None) -> Array:
        self.save_for_backward((mask, Like.of(x)))
        return dropped(x, mask)

    def backward(self, dout: ArrayLike) -> Array:
        """Return the gradient of the input, which is `dout` times the mask of the last `forward`."""
        mask, x = self.saved_for_backward()
        return dropped(x.checked("dout", dout), mask)


class TimeDropout(MaskingLayer):
    """Inverted dropout, which scales its output during training.

    In training, each element is zeroed with probability `dropout_ratio`, and the others are scaled up. In evaluation,
    the layer returns a copy of its input.

    ::

        y = x * keep / (1 - dropout_ratio)    in training, where keep is 0 or 1 at random
        y = x                                 in evaluation

    Parameters
    ----------
    dropout_ratio : float, default 0.5
        The probability of zeroing an element. It must be at least 0 and less than 1.
    seed : int, optional
        The seed of the layer's own random generator. By default, the masks follow ``np.random.seed``.

    Attributes
    ----------
    train_flg : bool
        True, the default, for training. Set it to False for evaluation.

    See Also
    --------
    Dropout : Dropout that scales its output during evaluation instead.
    no_dropout : Switch off all of a model's dropout temporarily.

    Examples
    --------
    >>> dropout = fastseq.TimeDropout(0.5)
    >>> np.unique(dropout.forward(np.ones((4, 10, 10))))
    array([0., 2.])
    >>> dropout.train_flg = False
    >>> np.unique(dropout.forward(np.ones((4, 10, 10))))
    array([1.])
    """

    uses_cache = True
    replayable = True
    tokenwise = True

    def forward(self, xs: ArrayLike, *, seq: Sequences | None = None) -> Array:
        """Apply dropout to `xs`, which may have any shape. `seq` has no effect."""
        return self._apply(checks.floats("xs", xs), self._new_mask())


class Dropout(MaskingLayer):
    """Dropout that scales its output during evaluation.

    ::

        y = x * keep                   in training, where keep is 0 or 1 at random
        y = x * (1 - dropout_ratio)    in evaluation

    Parameters
    ----------
    dropout_ratio : float, default 0.5
        The probability of zeroing an element, from 0 to 1.
    seed : int, optional
        The seed of the layer's own random generator. By default, the masks follow ``np.random.seed``.

    Attributes
    ----------
    train_flg : bool
        True, the default, for training. Set it to False for evaluation.

    See Also
    --------
    TimeDropout : Dropout that scales its output during training instead.
    """

    uses_cache = True

    def _checked_ratio(self, name: str, ratio: float) -> float:
        return checks.number(name, ratio, 0, 1)

    def forward(self, x: ArrayLike, train_flg: bool = True, *, seq: Sequences | None = None) -> Array:
        """Apply dropout to `x`, which may have any shape.

        The layer is in training only if both the `train_flg` argument and its `train_flg` attribute are true. `seq` has
        no effect.
        """
        x = checks.floats("x", x)
        ratio = self._checked_ratio("dropout_ratio", self.dropout_ratio)
        training = train_flg and self.train_flg
        return self._apply(x, self._sample_mask(ratio, 1.0) if training else DropoutMask(0, 0, 1 - ratio))
