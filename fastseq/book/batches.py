"""The book's batching: `batch_size` evenly spaced offsets into a corpus each advance `time_size` words per step."""

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array


def count_batches(name: str, targets: int, batch_size: int, time_size: int) -> int:
    needed = checks.whole_number("batch_size", batch_size, 1) * checks.whole_number("time_size", time_size, 1)
    if targets < needed:
        raise ValueError(
            f"{name} has {targets} words to predict, but one batch takes {needed} "
            f"(batch_size {batch_size} x time_size {time_size})"
        )
    return targets // needed


def batch_positions(targets: int, start: int, batch_size: int, time_size: int) -> Array:
    """Returns (batch_size, time_size) positions, which wrap around at the end of the corpus."""
    offsets = np.arange(batch_size)[:, None] * (targets // batch_size)
    return (offsets + np.arange(start, start + time_size)) % targets
