"""Samples negative examples, on the host, from NumPy's global RNG."""

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import distinct_draws
from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module, on_device_of, to_cpu

LARGEST_ID = 100_000_000
_KEYS_AT_ONCE = 1 << 22


def alias_table(p: Array) -> tuple[Array, Array]:
    """Splits p into equal slots of two words each: slot i is word i with probability shares[i], else aliases[i]."""
    shares, aliases = (p * len(p)).tolist(), list(range(len(p)))
    under, over = [i for i in aliases if shares[i] < 1], [i for i in aliases if shares[i] >= 1]
    while under and over:
        short, donor = under.pop(), over[-1]
        aliases[short] = donor
        shares[donor] -= 1 - shares[short]
        if shares[donor] < 1:
            under.append(over.pop())
    return np.array(shares), np.array(aliases)  # a slot that rounding left over is its own alias


class UnigramSampler:
    """Samples `sample_size` different words for each target, never the target itself.

    A word's probability, `word_p`, goes with its count in `corpus` raised to `power`.
    """

    def __init__(self, corpus: ArrayLike, power: float, sample_size: int) -> None:
        self.sample_size = checks.whole_number("sample_size", sample_size, 0)
        corpus = to_cpu(checks.integers("corpus", corpus, ("words",)))
        if not corpus.size:
            raise ValueError("corpus is empty, so there are no words to sample")
        if (bad := checks.outlier(corpus, 0, LARGEST_ID + 1)) is not None:
            raise ValueError(f"corpus holds id {bad}, but ids must be from 0 to {LARGEST_ID:,}")
        counts = np.bincount(corpus.astype(np.int64))
        seen, weights = counts > 0, np.zeros(len(counts))
        logs = checks.number("power", power) * np.log(counts[seen])
        weights[seen] = np.exp(logs - logs.max())
        self.word_p = weights

    @property
    def word_p(self) -> Array:
        """Read-only, since the table is built from it. Assign other weights to change it."""
        return self._word_p

    @word_p.setter
    def word_p(self, weights: ArrayLike) -> None:
        weights = to_cpu(checks.floats("word_p", weights, ("V",))).astype(np.float64)
        if not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any()):
            raise ValueError("word_p must be finite, not negative, and not all zero")
        self._word_p, self.vocab_size = weights / weights.sum(), len(weights)
        self._word_p.flags.writeable = False
        self._words = np.flatnonzero(self._word_p)
        self._shares, aliases = alias_table(self._word_p[self._words])
        self._choices = np.column_stack([self._words, self._words[aliases]]).ravel()  # each slot's two words in turn

    def get_negative_sample(self, target: ArrayLike) -> Array:
        """Ids (N,) -> (N, sample_size), as int32 on the same device."""
        target = checks.integers("target", target, ("N",)).astype(np.int64)
        wanted, xp = checks.whole_number("sample_size", self.sample_size, 0), array_module(target)
        target = xp.where(target < 0, target + self.vocab_size, target)
        if xp is np or wanted >= len(self._words):
            return on_device_of(target, self._sample(to_cpu(target), wanted))
        # Reading the targets would mean waiting. Sampling one more word and skipping the target comes to the same.
        spare = xp.asarray(self._sample(np.full(len(target), -1, np.int64), wanted + 1))
        return xp.where((spare[:, :-1] == target[:, None]).cumsum(axis=1) > 0, spare[:, 1:], spare[:, :-1])

    def _sample(self, target: Array, wanted: int) -> Array:
        if wanted >= len(self._words):
            others = len(self._words) - int(np.isin(target, self._words).any())
            if wanted > others:
                raise ValueError(f"sample_size is {wanted}, but the corpus has only {others} words besides the target")

        # Skipping the repeats among independent samples is the same as sampling without replacement.
        points = np.random.random((len(target), wanted + 3 + wanted // 4))
        sample = np.empty((len(target), wanted), np.int32)
        if distinct_draws(points, self._shares, self._choices, target, sample):  # the spare samples were enough
            return sample

        short = np.flatnonzero(sample[:, -1] < 0)
        at_once = max(_KEYS_AT_ONCE // len(self._words), 1)
        for start in range(0, len(short), at_once):
            rows = short[start : start + at_once]
            sample[rows] = self._completed(sample[rows], target[rows])
        return sample

    def _completed(self, sample: Array, target: Array) -> Array:
        """Fills the -1s that end each row. The words left race with exponential times, which is exact but slow."""
        times = np.log(np.random.standard_exponential((len(sample), len(self._words))) + 1e-300)
        times -= np.log(self._word_p[self._words])
        times[self._words == target[:, None]] = np.inf
        rows, columns = np.nonzero(sample >= 0)
        times[rows, np.searchsorted(self._words, sample[rows, columns])] = columns - 1e9  # earlier samples stay first
        return self._words[times.argsort(axis=1)[:, : sample.shape[1]]]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.vocab_size} words, sample_size={self.sample_size})"
