"""The prefixes that a language model's examples share, which it computes once for each batch."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from fastseq.backends.contract import Array
from fastseq.layers.shared_prefixes import common_length, sorted_by_prefix

SHORTEST_DOCUMENT = 32  # tokens; shorter prefixes are often shared by chance, by examples that are alike


class Prefixes:
    """An index of the examples' token ids.

    A *prefix group* is a set of examples that mostly consist of one prefix, such as the questions about one document. A
    prefix that all the examples have does not count, since every batch shares it anyway.
    """

    def __init__(self, texts: Sequence[Array]) -> None:
        self._texts = texts
        order = sorted_by_prefix(texts)
        self._ranks = np.argsort(order).tolist()
        shared = [common_length(texts[earlier], texts[later]) for earlier, later in pairwise(order)]
        everyone = min(shared, default=0)
        self.groups = list(range(len(texts)))  # each is named after its first example
        for (earlier, later), length in zip(pairwise(order), shared, strict=True):
            if length - everyone >= max((len(texts[later]) - everyone) / 2, SHORTEST_DOCUMENT):
                self.groups[later] = self.groups[earlier]

    def shared_with(self, example: int, others: Sequence[int]) -> int:
        """Return the length of the longest prefix that the example has in common with one of the others."""
        rank = self._ranks.__getitem__
        before = max((other for other in others if rank(other) < rank(example)), key=rank, default=None)
        after = min((other for other in others if rank(other) > rank(example)), key=rank, default=None)
        nearest = [self._texts[other] for other in (before, after) if other is not None]
        return max((common_length(self._texts[example], text) for text in nearest), default=0)
