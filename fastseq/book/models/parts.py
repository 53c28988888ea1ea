"""What the book's models share."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastseq import TimeAffine, TimeEmbedding, checks
from fastseq.backends.contract import Array


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        checks.whole_number(name, size, 1)


def given(**options: object) -> dict[str, Any]:
    """Only the options that are set, since a layer that the caller put in may not take them."""
    return {name: value for name, value in options.items() if value is not None}


def check_loss_came_last(model: object, layers: Iterable[object], loss_layer: object) -> None:
    """The book's programs may run a model's layers by hand, and then call its `backward`, so it saves nothing itself.

    This refuses a backward whose layers have run again since the loss, as far as they can tell.
    """
    finished = getattr(loss_layer, "ran_at", 0) or getattr(model, "ran_at", 0)
    for layer in layers:
        if 0 < finished < getattr(layer, "ran_at", 0):
            raise RuntimeError(
                f"{type(model).__name__}.backward needs forward just before it, "
                f"but its {type(layer).__name__} has run again since"
            )


class Initializer:
    """Weights come from NumPy's global RNG. Models ask in the order of `params`, so seeded runs match the book's."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._dtype = checks.float_type("dtype", dtype)

    def normal(self, rows: int, cols: int, divisor: float | None = None) -> Array:
        return (np.random.randn(rows, cols) / (divisor or math.sqrt(rows))).astype(self._dtype)

    def embedding(self, vocab_size: int, wordvec_size: int, hidden_size: int) -> TimeEmbedding:
        """A model's first layer, so it checks all three sizes."""
        check_sizes(vocab_size=vocab_size, wordvec_size=wordvec_size, hidden_size=hidden_size)
        return TimeEmbedding(self.normal(vocab_size, wordvec_size, 100))

    def cell(self, inputs: int, hidden: int, gates: int) -> tuple[Array, Array, Array]:
        """-> Wx, Wh and b"""
        width = gates * hidden
        return self.normal(inputs, width), self.normal(hidden, width), np.zeros(width, self._dtype)

    def output(self, W: Array) -> TimeAffine:
        return TimeAffine(W, np.zeros(W.shape[1], self._dtype))
