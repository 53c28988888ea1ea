import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu

MASKED, REPLACED = 0.8, 0.1  # fractions of the chosen tokens; the rest stay unchanged


def mask_tokens(
    ids: ArrayLike,
    mask_id: int,
    vocab_size: int,
    *,
    ratio: float = 0.15,
    skip_ids: ArrayLike | None = None,
    seed: int | None = None,
) -> tuple[Array, Array]:
    """Masks tokens as BERT does. Returns the inputs, and labels that are -1 except at the chosen tokens.

    Each token that is not in `skip_ids` is chosen with probability `ratio`. Of those, 80% become `mask_id` and 10% a
    random id. With no seed, one is sampled from NumPy's global RNG.
    """
    ids = to_cpu(checks.integers("ids", ids)).astype(np.int64)
    checks.whole_number("mask_id", mask_id, 0, checks.whole_number("vocab_size", vocab_size, 1) - 1)
    skipped = to_cpu(checks.integers("skip_ids", [] if skip_ids is None else skip_ids))
    random = np.random.default_rng(checks.seed(seed))
    chosen = (random.random(ids.shape) < checks.number("ratio", ratio, 0, 1)) & ~np.isin(ids, skipped)
    roll = np.where(chosen, random.random(ids.shape), 1)
    inputs = np.select(
        [roll < MASKED, roll < MASKED + REPLACED], [mask_id, random.integers(0, vocab_size, ids.shape)], ids
    )
    return inputs, np.where(chosen, ids, -1)
