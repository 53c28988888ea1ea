"""The language models of chapter 6, with chapter 7's sampling."""

from collections.abc import Iterable

import numpy as np

from fastseq import checks, no_backward, softmax, to_cpu
from fastseq.book.models.rnnlm import BetterRnnlm, RecurrentModel, Rnnlm
from fastseq.generation.decoding import LONGEST, check_logits

_MOST_RETRIES = 100  # then the skipped words are left out of the sampling, so that generation always ends


class Sampling(RecurrentModel):
    @no_backward()
    def generate(self, start_id: int, skip_ids: Iterable[int] | None = None, sample_size: int = 100) -> list[int]:
        """`sample_size` ids that begin with `start_id` and go on from the present state.

        A sample that is in `skip_ids` is discarded, and the last word is fed again, as in the book.
        """
        words = [checks.integers("start_id", start_id).item()]
        sample_size = checks.whole_number("sample_size", sample_size, 0, LONGEST)
        skipped = set() if skip_ids is None else set(checks.integers("skip_ids", list(skip_ids)).ravel().tolist())
        retries = 0
        while len(words) < sample_size:
            logits = to_cpu(self.predict([words[-1:]])).ravel()
            check_logits(logits.max())
            if retries >= _MOST_RETRIES:
                allowed = ~np.isin(np.arange(len(logits)), list(skipped))
                if not allowed.any():
                    raise ValueError("skip_ids holds every word, so none is left to sample")
                logits = np.where(allowed, logits, -np.inf)
            word = int(np.random.choice(len(logits), p=softmax(logits)))
            retries = retries + 1 if word in skipped else 0
            if not retries:
                words.append(word)
        return words


class RnnlmGen(Sampling, Rnnlm):
    """`Rnnlm` that can `generate`."""


class BetterRnnlmGen(Sampling, BetterRnnlm):
    """`BetterRnnlm` that can `generate`."""
