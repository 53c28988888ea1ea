"""The encoders of chapters 7 and 8: an embedding and an LSTM over ids (N, S)."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastseq import Layer, Sequences, TimeLSTM, checks
from fastseq.backends.contract import Array
from fastseq.book.models.parts import Initializer, given


def last_steps(hs: Array, lengths: ArrayLike | None) -> Any:
    """Return an index that selects each sequence's last real step from `hs` (N, S, H)."""
    if hs.shape[1] == 0:
        raise ValueError("the source has no steps, so there is no state to decode from")
    if lengths is None:
        return np.s_[:, -1]
    return np.s_[np.arange(len(hs)), Sequences.of(hs, lengths).lengths - 1]


class Encoder(Layer):
    """The encoder of `Seq2seq`, which reads a source and returns its last hidden state.

    ::

        h = lstm(embed(xs))[:, -1]

    Parameters
    ----------
    vocab_size : int
        The vocabulary size, V.
    wordvec_size : int
        The width of the word embeddings, D.
    hidden_size : int
        The width of the hidden state, H.
    dtype : dtype, default np.float32
        The float type of the weights. Use ``np.float64`` for gradient checks.

    Attributes
    ----------
    embed : TimeEmbedding
    lstm : TimeLSTM
    hs : array of shape (N, S, H) or None
        All the hidden states of the last `forward`.
    """

    _gathers_weights = True

    def __init__(self, vocab_size: int, wordvec_size: int, hidden_size: int, *, dtype: DTypeLike = np.float32) -> None:
        init = Initializer(dtype)
        self.embed = init.embedding(vocab_size, wordvec_size, hidden_size)
        self.lstm = TimeLSTM(*init.cell(wordvec_size, hidden_size, 4))
        self.hs: Array | None = None

    def _states(self, xs: ArrayLike, lengths: ArrayLike | None) -> Array:
        return self.lstm.forward(self.embed.forward(xs), **given(lengths=lengths))

    def forward(self, xs: ArrayLike, lengths: ArrayLike | None = None) -> Array:
        """Return the last hidden state (N, H) of the ids `xs` (N, S).

        If `lengths` (N,) is given, the result is the hidden state at each sequence's last real token.
        """
        hs = self.hs = self._states(xs, lengths)
        last = last_steps(hs, lengths)
        self.save_for_backward(last)
        return hs[last].copy()

    def backward(self, dh: ArrayLike) -> None:
        """Fill `grads` given `dh` (N, H), and return None."""
        last = self.saved_for_backward()
        assert self.hs is not None
        dhs = np.zeros_like(self.hs)
        dhs[last] = checks.floats("dh", dh, self.hs.shape[::2], self.hs)
        self.embed.backward(self.lstm.backward(dhs))


class AttentionEncoder(Encoder):
    """The encoder of `AttentionSeq2seq`, which returns the hidden state of every source step.

    ::

        hs = lstm(embed(xs))

    Parameters
    ----------
    vocab_size : int
        The vocabulary size, V.
    wordvec_size : int
        The width of the word embeddings, D.
    hidden_size : int
        The width of the hidden state, H.
    dtype : dtype, default np.float32
        The float type of the weights. Use ``np.float64`` for gradient checks.

    Attributes
    ----------
    embed : TimeEmbedding
    lstm : TimeLSTM
    """

    def forward(self, xs: ArrayLike, lengths: ArrayLike | None = None) -> Array:
        """Return the hidden states (N, S, H) of the ids `xs` (N, S).

        If `lengths` (N,) is given, the hidden states after each sequence's last real token are zeros.
        """
        hs = self._states(xs, lengths)
        self.save_for_backward()
        return hs

    def backward(self, dhs: ArrayLike) -> None:
        """Fill `grads` given `dhs` (N, S, H), and return None."""
        if self.ran_at:  # a subclass with its own forward saves nothing
            self.saved_for_backward()
        self.embed.backward(self.lstm.backward(dhs))
