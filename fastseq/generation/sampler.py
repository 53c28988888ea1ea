"""How the next token is chosen from a model's logits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.generation.decoding import check_logits

LogitsProcessor = Callable[[list[int], Array], Array]  # (the tokens so far, logits (V,)) -> new logits (V,)
MOST_LOGPROBS = 100  # alternatives that may be reported for each token
BLOCK = 256  # tokens whose weights are summed together, so that sampling needs no running sum over the vocabulary


@dataclass(eq=False)
class Sampler:
    """The checked options that choose a token. `sample_stream` describes them, and they apply in this order."""

    vocab_size: int
    _: KW_ONLY
    skip_ids: ArrayLike | None = None
    logit_bias: Mapping[int, float] | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    logits_processors: Sequence[LogitsProcessor] = ()
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    end_id: ArrayLike | None = None
    logprobs: int | None = None

    def __post_init__(self) -> None:
        V = self.vocab_size
        self._skipped = checks.host_ids("skip_ids", [] if self.skip_ids is None else self.skip_ids, V, low=-V)
        if not isinstance(self.logit_bias, Mapping | None):
            raise TypeError(f"logit_bias must be a dict from token ids to numbers, not {self.logit_bias!r}")
        biases = self.logit_bias or {}
        self._biased = checks.host_ids("logit_bias", list(biases), V)
        self._biases = np.array([checks.number("logit_bias", bias, -1e6, 1e6) for bias in biases.values()])
        checks.number("repetition_penalty", checks.positive("repetition_penalty", self.repetition_penalty), 1e-6, 1e6)
        checks.number("presence_penalty", self.presence_penalty, -1e6, 1e6)
        checks.number("frequency_penalty", self.frequency_penalty, -1e6, 1e6)
        checks.whole_number("no_repeat_ngram_size", self.no_repeat_ngram_size, 0, 1000)
        if not isinstance(self.logits_processors, Sequence) or not all(map(callable, self.logits_processors)):
            raise TypeError("logits_processors must be a list of functions, each from (ids, logits) to new logits")
        checks.number("temperature", self.temperature, 0)
        if self.top_k is not None:
            checks.whole_number("top_k", self.top_k, 1)
        checks.number("top_p", checks.positive("top_p", self.top_p), high=1)
        checks.number("min_p", self.min_p, 0, 1)
        ends = checks.integers("end_id", [] if self.end_id is None else self.end_id).ravel().tolist()
        self.end_ids = {checks.whole_number("end_id", i, 0, V - 1) for i in ends}
        if self.logprobs is not None:
            checks.whole_number("logprobs", self.logprobs, 0, MOST_LOGPROBS)
        self.seed = checks.seed(self.seed)

    @property
    def can_end(self) -> bool:
        return bool(self.end_ids - set((self._skipped % self.vocab_size).ravel().tolist()))

    def adjusted(self, logits: Array, tokens: list[int], prompt_length: int) -> Array:
        """Applies the options that come before the temperature. It may overwrite the logits (V,)."""
        if self._skipped.size:
            logits[self._skipped] = -np.inf
        if self._biased.size:
            logits[self._biased] += self._biases
        if self.repetition_penalty != 1:
            seen = logits[tokens]
            logits[tokens] = np.where(seen > 0, seen / self.repetition_penalty, seen * self.repetition_penalty)
        if self.presence_penalty or self.frequency_penalty:
            generated, counts = np.unique(np.array(tokens[prompt_length:], np.int64), return_counts=True)
            logits[generated] -= self.presence_penalty + self.frequency_penalty * counts
        if 0 < self.no_repeat_ngram_size <= len(tokens):
            logits[_ngram_endings(tokens, self.no_repeat_ngram_size)] = -np.inf
        for processor in self.logits_processors:
            result = processor(tokens.copy(), logits)
            logits = checks.floats("the result of a logits processor", result, logits.shape).astype(logits.dtype)
        return logits

    def choose(self, logits: Array, random: Callable[[], float]) -> int:
        """Samples from the adjusted logits (V,). `random` gives a number from 0 up to 1."""
        best = int(logits.argmax())  # a NaN, if there is one
        check_logits(logits[best])
        if self.temperature == 0:
            return best
        ids = None  # of the tokens that are still candidates, unless all are
        if self.top_k is not None and self.top_k < len(logits):
            ids = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])
        gaps = (logits if ids is None else logits[ids]) - logits[best]
        temperature = min(max(self.temperature, 1e-30), 1e30)  # beyond these, float32 would give 0 / 0 or inf / inf
        with np.errstate(over="ignore"):
            weights = np.exp(gaps / temperature)  # probabilities, as multiples of the largest
        if self.top_p < 1 or self.min_p:
            weights *= weights >= max(_least_weight_in_nucleus(weights, self.top_p), self.min_p)
        sampled = _sample_index(weights, 1 - random())
        return sampled if ids is None else int(ids[sampled])


def _ngram_endings(tokens: list[int], size: int) -> Array:
    """Returns the tokens that would complete an n-gram which the text already has."""
    ngrams = np.lib.stride_tricks.sliding_window_view(np.array(tokens), size)
    begins_alike = (ngrams[:, :-1] == tokens[len(tokens) - size + 1 :]).all(axis=1)
    return ngrams[begins_alike, -1]


def _least_weight_in_nucleus(weights: Array, top_p: float) -> float:
    if top_p == 1:
        return 0.0
    total = float(weights.sum())
    negligible = (1 - top_p) * total / len(weights)  # all smaller weights together are less than 1 - top_p of the total
    falling = np.sort(weights[weights >= min(negligible, 1)])[::-1]
    count = int(falling.cumsum(dtype=np.float64).searchsorted(top_p * total))
    return falling[min(count, len(falling) - 1)]


def _sample_index(weights: Array, fraction: float) -> int:
    """Returns where the running sum of the weights reaches a fraction in (0, 1] of their total. Its weight is not 0."""
    block_sums = np.add.reduceat(weights, np.arange(0, len(weights), BLOCK)).cumsum(dtype=np.float64)
    wanted = fraction * block_sums[-1]
    block = int(block_sums.searchsorted(wanted))
    left = wanted - (block_sums[block - 1] if block else 0)
    sums = weights[block * BLOCK : (block + 1) * BLOCK].cumsum(dtype=np.float64)
    return block * BLOCK + int(sums.searchsorted(min(left, sums[-1])))
