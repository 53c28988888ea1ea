"""Token masking, for training a masked language model."""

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
    """Hide random tokens as BERT does, and return the inputs and labels for a masked language model.

    Of the chosen tokens, 80% become `mask_id`, 10% become a random token, and 10% stay as they are.

    Parameters
    ----------
    ids : int array of any shape
    mask_id : int
        The id of the mask token.
    vocab_size : int
        The random tokens are sampled from the ids below this.
    ratio : float, default 0.15
        The probability that a token is chosen.
    skip_ids : list of int, optional
        Tokens that are never chosen, such as padding and the special tokens.
    seed : int, optional
        By default, the seed comes from NumPy's global generator.

    Returns
    -------
    inputs : int array of the same shape
        A masked copy of `ids`.
    labels : int array of the same shape
        The original id at each chosen token, and -1 elsewhere.

    Examples
    --------
    >>> inputs, labels = fastseq.mask_tokens([[0, 5, 6, 1]], mask_id=2, vocab_size=10, ratio=1, skip_ids=[0, 1])
    >>> labels
    array([[-1,  5,  6, -1]])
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
