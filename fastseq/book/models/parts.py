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
    """Return only the options that are set, because a layer that the user swapped in may not take the others."""
    return {name: value for name, value in options.items() if value is not None}


def check_loss_came_last(model: object, layers: Iterable[object], loss_layer: object) -> None:
    """Refuse a backward pass if any of the layers has run again since the loss, as far as their `ran_at` shows.

    The book's programs may run a model's layers by hand and then call its `backward`. So the model cannot rely on
    anything that its own `forward` saved.
    """
    finished = getattr(loss_layer, "ran_at", 0) or getattr(model, "ran_at", 0)
    for layer in layers:
        if 0 < finished < getattr(layer, "ran_at", 0):
            raise RuntimeError(
                f"{type(model).__name__}.backward needs forward just before it, "
                f"but its {type(layer).__name__} has run again since"
            )


class Initializer:
    """Samples weights from NumPy's global RNG, in the order of `params`, so that seeded runs match the book's."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._dtype = checks.float_type("dtype", dtype)

    def normal(self, rows: int, cols: int, divisor: float | None = None) -> Array:
        return (np.random.randn(rows, cols) / (divisor or math.sqrt(rows))).astype(self._dtype)

    def embedding(self, vocab_size: int, wordvec_size: int, hidden_size: int) -> TimeEmbedding:
        """Return the embedding layer. Every model creates it first, so this also checks all three sizes."""
        check_sizes(vocab_size=vocab_size, wordvec_size=wordvec_size, hidden_size=hidden_size)
        return TimeEmbedding(self.normal(vocab_size, wordvec_size, 100))

    def cell(self, inputs: int, hidden: int, gates: int) -> tuple[Array, Array, Array]:
        """Return Wx, Wh and b."""
        width = gates * hidden
        return self.normal(inputs, width), self.normal(hidden, width), np.zeros(width, self._dtype)

    def output(self, W: Array) -> TimeAffine:
        return TimeAffine(W, np.zeros(W.shape[1], self._dtype))
