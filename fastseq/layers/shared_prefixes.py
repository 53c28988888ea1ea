"""Finds the prefixes that the sequences of a batch have in common, so that a causal model computes each only once.

Each sequence keeps only the tokens after its shared prefix. Most layers treat every token alone, and so just get fewer
of them. Attention gathers the keys and values of each whole sequence, and attends from the tokens that it kept.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.backends.devices import on_device_of
from fastseq.layers.declarations import fuses, is_tokenwise
from fastseq.layers.sequences import Sequences
from fastseq.layers.skipping import has_dropout
from fastseq.layers.tree import layers_in

LEAST_SAVING = 0.05  # the fraction of the tokens that must be repeats, to repay the gathering


class Gather:
    """Takes some of `count` packed tokens. A token may be taken several times, and then its gradients are summed."""

    def __init__(self, rows: Array, count: int) -> None:
        self.rows = rows
        self.count = count

    def forward(self, x: Array) -> Array:
        return backend_for(x).embedding_forward(x, on_device_of(x, self.rows))

    def backward(self, dout: Array, dx: Array | None = None) -> Array:
        backend = backend_for(dout)
        dx = backend.empty((self.count, dout.shape[1]), dout) if dx is None else dx
        backend.embedding_backward(on_device_of(dout, self.rows), dout, dx)
        return dx


class SharedPrefixes(Sequences):
    """The layout of the tokens that are left when each shared prefix is kept only once."""

    whole: Sequences  # the layout with every token
    gather: Gather  # takes the tokens of `whole` from those that are left
    _buffers: dict[tuple[int, str], Array]

    def whole_keys(self, kv: Array) -> Array:
        """Return the keys and values of every token of `whole`.

        All attention layers get the same array, and refill it before their backward pass. Otherwise each would hold a
        copy of the prefix for every sequence.
        """
        gathered = self.gather.forward(kv)
        buffer = self._buffers.setdefault((kv.shape[1], kv.dtype.char), gathered)
        if buffer is not gathered:
            buffer[...] = gathered
        return buffer


def common_length(first: Array, second: Array) -> int:
    """Return the length of the prefix that two sequences of ids have in common."""
    shortest = min(len(first), len(second))
    differences = np.flatnonzero(first[:shortest] != second[:shortest])
    return int(differences[0]) if len(differences) else shortest


def sorted_by_prefix(texts: Sequence[Array]) -> list[int]:
    """Return an order in which each text follows the one that it shares most with, of all those before it."""
    return sorted(range(len(texts)), key=lambda n: texts[n].tobytes())


def find_shared_prefixes(ids: Array, seq: Sequences) -> SharedPrefixes | None:
    """Return the layout that keeps each prefix of the packed `ids` (R,) once, or None if that would save too little."""
    texts = [ids[seq.span(n)] for n in range(len(seq.lengths))]
    neighbours = list(pairwise(sorted_by_prefix(texts)))
    shared = np.zeros(len(texts), np.int64)
    for earlier, later in neighbours:
        shared[later] = common_length(texts[earlier], texts[later])
    if shared.sum() <= LEAST_SAVING * seq.rows:
        return None

    steps = np.arange(seq.shape[1])
    is_kept = (shared[:, None] <= steps) & (steps < seq.lengths[:, None])  # (N, T)
    layout = SharedPrefixes.masked(is_kept, keep_positions=True)
    rows = np.zeros(seq.shape, np.int64)  # for each token, the index of the one that is computed in its place
    rows[is_kept] = np.arange(layout.rows)
    for earlier, later in neighbours:
        rows[later, : shared[later]] = rows[earlier, : shared[later]]
    layout.whole = seq
    layout.gather = Gather(seq.pack(rows), layout.rows)
    layout._buffers = {}
    return layout


def can_share_prefixes(*roots: object) -> bool:
    """Return whether these layers give a prefix the same values in every sequence, which dropout would not."""
    for layer in layers_in(*roots):
        is_causal_attention = fuses(layer, "shared_prefixes") and layer.causal
        if has_dropout(layer) or not (is_causal_attention or is_tokenwise(layer)):
            return False
    return True
