"""Freshly initialised layers, as the book draws them.

Weights come from NumPy's global stream. Models ask in the order of `params`, so seeded runs match the book's.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fastseq import TimeAffine, TimeEmbedding, checks
from fastseq.models.bases.hints import Array
from fastseq.models.bases.model import check_sizes


class CellWeights(NamedTuple):
    Wx: Array
    Wh: Array
    b: Array


class Draws:
    def __init__(self, dtype: DTypeLike) -> None:
        self._dtype = checks.float_type("dtype", dtype)

    def normal(self, rows: int, cols: int, divisor: float | None = None) -> Array:
        return (np.random.randn(rows, cols) / (divisor or math.sqrt(rows))).astype(self._dtype)

    def embedding(self, vocab_size: int, wordvec_size: int, hidden_size: int) -> TimeEmbedding:
        """A model's first part, so it checks all three sizes."""
        check_sizes(vocab_size=vocab_size, wordvec_size=wordvec_size, hidden_size=hidden_size)
        return TimeEmbedding(self.normal(vocab_size, wordvec_size, 100))

    def cell(self, inputs: int, hidden: int, gates: int) -> CellWeights:
        width = gates * hidden
        return CellWeights(self.normal(inputs, width), self.normal(hidden, width), np.zeros(width, self._dtype))

    def output(self, W: Array) -> TimeAffine:
        return TimeAffine(W, np.zeros(W.shape[1], self._dtype))
