"""Freshly initialised layers.

Weights come from NumPy's global stream. Models ask in the order of `params`, so seeded runs match the book's.
"""

import math
from typing import Any

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.layers.affine import TimeAffine
from fastseq.layers.embedding import TimeEmbedding


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        checks.whole_number(name, size, 1)


def normal(rows: int, cols: int, divisor: float | None = None) -> Array:
    return (np.random.randn(rows, cols) / (divisor or math.sqrt(rows))).astype(np.float32)


def embedding(vocab_size: int, wordvec_size: int, hidden_size: int) -> TimeEmbedding:
    """A model's first part, so it checks all three sizes."""
    check_sizes(vocab_size=vocab_size, wordvec_size=wordvec_size, hidden_size=hidden_size)
    return TimeEmbedding(normal(vocab_size, wordvec_size, 100))


def cell_weights(inputs: int, hidden: int, gates: int) -> tuple[Array, Array, Array]:
    return normal(inputs, gates * hidden), normal(hidden, gates * hidden), np.zeros(gates * hidden, np.float32)


def output(W: Array) -> TimeAffine:
    return TimeAffine(W, np.zeros(W.shape[1], np.float32))


def joined(*parts: Any) -> tuple[list[Array], list[Array]]:
    """The params and the grads of some parts, end to end."""
    return [param for part in parts for param in part.params], [grad for part in parts for grad in part.grads]
