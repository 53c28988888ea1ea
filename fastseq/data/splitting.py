"""Holds out a part of the training examples for validation."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from fastseq.notices import count_of

LARGEST_FRACTION = 0.2  # of the examples, that one group may take


class Split(NamedTuple):
    train: list[int]  # the indices of the examples
    valid: list[int]


def hold_out(keys: Sequence[Hashable], wanted: int, labels: Sequence[str], say: Callable[[str], None]) -> Split:
    """Holds out up to `wanted` examples from all over the data, whatever the run's seed.

    Examples with the same key stay on one side, or validation would reward memorising. Each label keeps an example.
    """
    copies: dict[Hashable, list[int]] = defaultdict(list)
    for i, key in enumerate(keys):
        copies[key].append(i)
    groups = list(copies.values())
    left = Counter(labels)
    held: set[int] = set()
    for i in np.argsort(np.random.PCG64(0).random_raw(len(groups))).tolist():  # the same bits in every NumPy version
        if len(held) + len(groups[i]) <= wanted:
            taken = Counter(labels[member] for member in groups[i])
            if all(left[label] > count for label, count in taken.items()):
                left.subtract(taken)
                held.update(groups[i])
    if not held and not any(labels):  # every group is larger than was wanted, as with many questions on each image
        smallest = min(groups, key=len)
        held = set(smallest if len(smallest) <= LARGEST_FRACTION * len(keys) and len(smallest) > wanted else ())
    if held:
        say(f"no validation data was given, so {count_of(len(held), 'example')} will be held out")
    else:
        say("there are too few different examples to hold any out, so nothing is validated")
    return Split([i for i in range(len(keys)) if i not in held], sorted(held))
