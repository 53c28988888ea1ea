"""Splits examples into training and validation sets, and groups them into batches."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from operator import index
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from fastseq import checks
from fastseq.data.batches import Batch

HELD_OUT = 0.05  # the fraction of the examples that is held out when there is no validation file
Item = TypeVar("Item")


class Split(NamedTuple, Generic[Item]):
    train: list[Item]
    valid: list[Item]


def hold_out(examples: Sequence[Item], limit: int, classes: Sequence[Hashable] | None = None) -> Split[Item]:
    """Holds out examples from all over the file, whatever the run's seed. Each class keeps a training example."""
    classes = [None] * len(examples) if classes is None else classes
    left = Counter(classes)
    wanted = min(max(round(HELD_OUT * len(examples)), min(len(examples) // 10, 20), 1), limit)
    held: set[int] = set()
    for i in np.argsort(
        np.random.PCG64(0).random_raw(len(examples))
    ).tolist():  # these bits are the same in every NumPy
        if len(held) < wanted and left[classes[i]] > 1:
            left[classes[i]] -= 1
            held.add(i)
    if not held:
        raise ValueError("there are too few examples to hold any out; give more, or a validation file (--valid)")
    return Split([example for i, example in enumerate(examples) if i not in held], [examples[i] for i in sorted(held)])


class ExampleBatches:
    """Call it for an epoch's batches. A batch ends at `batch_size` examples, or before it exceeds `batch_tokens`."""

    def __init__(
        self, lengths: Sequence[int], make: Callable[[list[int]], Batch], batch_size: int, batch_tokens: int, seed: int
    ) -> None:
        self._lengths = lengths
        self._make = make
        self._max_examples = checks.whole_number("batch_size", batch_size, 1)
        self._max_tokens = checks.whole_number("batch_tokens", batch_tokens, 1)
        self._seed = checks.whole_number("seed", seed, 0)

    def __call__(self, epoch: int) -> "Batches":
        members: list[list[int]] = []
        tokens = 0
        for example in np.random.default_rng([self._seed, epoch]).permutation(len(self._lengths)).tolist():
            tokens += self._lengths[example]
            if not members or len(members[-1]) == self._max_examples or tokens > self._max_tokens:
                members.append([])
                tokens = self._lengths[example]
            members[-1].append(example)
        return Batches(members, self._make)


class Batches:
    """A list of batches, each of which is built when it is indexed."""

    def __init__(self, members: list[list[int]], make: Callable[[list[int]], Batch]) -> None:
        self._members = members
        self._make = make

    def __len__(self) -> int:
        return len(self._members)

    def __getitem__(self, position: int) -> Batch:
        return self._make(self._members[index(position)])
