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
    """Split p into equal slots of two words each: slot i is word i with probability shares[i], else aliases[i]."""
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
    """A sampler of negative examples, which favours frequent words.

    ::

        word_p[w] = count[w] ** power / sum(count ** power)

    Sampling follows ``np.random.seed``. A word that does not occur in the corpus is never sampled.

    Parameters
    ----------
    corpus : int array of shape (words,)
        The text in which the words are counted. Ids must be from 0 to 100 million.
    power : float
        The exponent that is applied to the counts. word2vec uses 0.75.
    sample_size : int
        The number of words to sample for each target.

    Attributes
    ----------
    vocab_size : int
        The length of `word_p`, which starts as the largest id in the corpus plus 1.

    Examples
    --------
    >>> sampler = fastseq.UnigramSampler([0, 1, 1, 2], power=1, sample_size=2)
    >>> sampler.word_p.round(2)
    array([0.25, 0.5 , 0.25])
    >>> sorted(sampler.get_negative_sample([1])[0].tolist())
    [0, 2]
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
        """The probability of each word, as an array (V,).

        The array cannot be edited in place. To change it, assign an array of non-negative weights, which are then
        normalised.
        """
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
        self._choices = np.column_stack([self._words, self._words[aliases]]).ravel()  # the two words of each slot

    def get_negative_sample(self, target: ArrayLike) -> Array:
        """Sample `sample_size` different words for each target, never the target itself.

        Parameters
        ----------
        target : int array of shape (N,)

        Returns
        -------
        int32 array of shape (N, sample_size)
            The sampled ids, on the same device as `target`.

        Raises
        ------
        ValueError
            If the corpus has fewer than `sample_size` words besides the target.
        """
        target = checks.integers("target", target, ("N",)).astype(np.int64)
        wanted, xp = checks.whole_number("sample_size", self.sample_size, 0), array_module(target)
        target = xp.where(target < 0, target + self.vocab_size, target)
        if xp is np or wanted >= len(self._words):
            return on_device_of(target, self._sample(to_cpu(target), wanted))
        # Reading the targets would wait for the GPU. Sampling one more word and skipping the target is equivalent.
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
        """Replace the -1s at the end of each sample by an exponential race of the other words. It is exact but slow."""
        times = np.log(np.random.standard_exponential((len(sample), len(self._words))) + 1e-300)
        times -= np.log(self._word_p[self._words])
        times[self._words == target[:, None]] = np.inf
        rows, columns = np.nonzero(sample >= 0)
        times[rows, np.searchsorted(self._words, sample[rows, columns])] = columns - 1e9  # earlier samples stay first
        return self._words[times.argsort(axis=1)[:, : sample.shape[1]]]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.vocab_size} words, sample_size={self.sample_size})"
