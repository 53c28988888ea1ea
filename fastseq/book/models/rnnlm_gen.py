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
        """Sample a text word by word, continuing from the model's current state.

        The batch size is 1, so call `reset_state` first if the model last ran on a larger batch.

        Parameters
        ----------
        start_id : int
            The first word.
        skip_ids : iterable of int, optional
            Words that must not be generated. As in the book, such a sample is discarded and the previous word is fed to
            the model again. After 100 discards in a row, these words are excluded from the next sample.
        sample_size : int, default 100
            The length of the result, including `start_id`.

        Returns
        -------
        list of int
            The ids, beginning with `start_id`.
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
    """An `Rnnlm` with the `generate` method of chapter 7.

    Parameters
    ----------
    vocab_size : int, default 10000
        The vocabulary size, V.
    wordvec_size : int, default 100
        The width of the word embeddings, D.
    hidden_size : int, default 100
        The width of the hidden state, H.
    dtype : dtype, default np.float32
        The float type of the weights. Use ``np.float64`` for gradient checks.

    See Also
    --------
    sample : Sampling with a temperature and other options, from any language model.

    Examples
    --------
    >>> model = fastseq.RnnlmGen(vocab_size=50, wordvec_size=16, hidden_size=16)
    >>> ids = model.generate(start_id=7, skip_ids=[0], sample_size=10)
    >>> len(ids), ids[0], 0 in ids
    (10, 7, False)
    """


class BetterRnnlmGen(Sampling, BetterRnnlm):
    """A `BetterRnnlm` with the `generate` method of chapter 7.

    Parameters
    ----------
    vocab_size : int, default 10000
        The vocabulary size, V.
    wordvec_size : int, default 650
        The width of the word embeddings. It must equal `hidden_size`, because the weights are tied.
    hidden_size : int, default 650
        The width of the hidden state, H.
    dropout_ratio : float, default 0.5
        The dropout probability of all three dropout layers.
    dtype : dtype, default np.float32
        The float type of the weights. Use ``np.float64`` for gradient checks.

    See Also
    --------
    sample : Sampling with a temperature and other options, from any language model.
    """
