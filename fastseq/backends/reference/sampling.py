import numpy as np

from fastseq.backends.contract import Array


def distinct_draws(uniforms: Array, thresholds: Array, choices: Array, avoided: Array, sample: Array) -> bool:
    """Fills each row of `sample` (N, K) with the first K distinct words that its `uniforms` (N, M) select.

    A number in [0, 1) picks a slot of an alias table, and one of that slot's two `choices`. The row's `avoided` word is
    skipped. A row that runs out of numbers ends in -1s. Returns whether every row was filled.
    """
    scaled = uniforms * len(thresholds)
    slots = scaled.astype(np.intp)
    takes_alias = scaled - slots >= thresholds[slots]
    sample.fill(-1)
    for row, words in enumerate(choices[2 * slots + takes_alias].tolist()):
        distinct = dict.fromkeys(words)  # in order
        distinct.pop(int(avoided[row]), None)
        kept = list(distinct)[: sample.shape[1]]
        sample[row, : len(kept)] = kept
    return bool((sample >= 0).all())
