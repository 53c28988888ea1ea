import numpy as np

from fastseq.backends.contract import Array


def distinct_draws(points: Array, shares: Array, choices: Array, avoided: Array, sample: Array) -> bool:
    """Fills each row of `sample` (N, K) with the first K different words that its `points` (N, M) land on.

    A point in [0, 1) picks a slot of an alias table, and one of that slot's two `choices`. The row's `avoided` word is
    passed over. A row that runs out of points ends in -1s. -> whether none did
    """
    spots = points * len(shares)
    slots = spots.astype(np.intp)
    takes_alias = spots - slots >= shares[slots]
    sample.fill(-1)
    for row, words in enumerate(choices[2 * slots + takes_alias].tolist()):
        distinct = dict.fromkeys(words)  # in order
        distinct.pop(int(avoided[row]), None)
        kept = list(distinct)[: sample.shape[1]]
        sample[row, : len(kept)] = kept
    return bool((sample >= 0).all())
