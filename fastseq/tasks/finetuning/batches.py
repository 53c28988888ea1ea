"""Which rows are held out, and which go together in a batch."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from operator import index
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from fastseq import checks
from fastseq.data.batches import Batch

HELD_OUT = 0.05  # the share of the rows, when there is no validation file
Row = TypeVar("Row")


class Split(NamedTuple, Generic[Row]):
    train: list[Row]
    valid: list[Row]


def hold_out(rows: Sequence[Row], most: int, kinds: Sequence[Hashable] | None = None) -> Split[Row]:
    """From all over the file, and the same ones whatever the run's seed. Each kind keeps a row to train on."""
    kinds = [None] * len(rows) if kinds is None else kinds
    left = Counter(kinds)
    wanted = min(max(round(HELD_OUT * len(rows)), min(len(rows) // 10, 20), 1), most)
    held: set[int] = set()
    for i in np.argsort(np.random.PCG64(0).random_raw(len(rows))).tolist():  # whose bits no version of NumPy changes
        if len(held) < wanted and left[kinds[i]] > 1:
            left[kinds[i]] -= 1
            held.add(i)
    if not held:
        raise ValueError("there are too few rows to hold any out; give more, or a file to validate on (--valid)")
    return Split([row for i, row in enumerate(rows) if i not in held], [rows[i] for i in sorted(held)])


class RowBatches:
    """A batch ends at `batch_size` rows or before it passes `batch_tokens`. Calling this gives an epoch's batches."""

    def __init__(
        self, lengths: Sequence[int], make: Callable[[list[int]], Batch], batch_size: int, batch_tokens: int, seed: int
    ) -> None:
        self._lengths = lengths
        self._make = make
        self._most_rows = checks.whole_number("batch_size", batch_size, 1)
        self._most_tokens = checks.whole_number("batch_tokens", batch_tokens, 1)
        self._seed = checks.whole_number("seed", seed, 0)

    def __call__(self, epoch: int) -> "Batches":
        members: list[list[int]] = []
        tokens = 0
        for row in np.random.default_rng([self._seed, epoch]).permutation(len(self._lengths)).tolist():
            tokens += self._lengths[row]
            if not members or len(members[-1]) == self._most_rows or tokens > self._most_tokens:
                members.append([])
                tokens = self._lengths[row]
            members[-1].append(row)
        return Batches(members, self._make)


class Batches:
    """A list of batches that are made on request."""

    def __init__(self, members: list[list[int]], make: Callable[[list[int]], Batch]) -> None:
        self._members = members
        self._make = make

    def __len__(self) -> int:
        return len(self._members)

    def __getitem__(self, position: int) -> Batch:
        return self._make(self._members[index(position)])
