"""The encoders of chapters 7 and 8: an embedding and an LSTM over ids (N, S)."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastseq import Layer, Sequences, TimeLSTM, checks
from fastseq.backends.contract import Array
from fastseq.book.models.parts import Initializer, given


def last_steps(hs: Array, lengths: ArrayLike | None) -> Any:
    """An index of each sequence's last real step of hs (N, S, H)."""
    if hs.shape[1] == 0:
        raise ValueError("the source has no steps, so there is no state to decode from")
    if lengths is None:
        return np.s_[:, -1]
    return np.s_[np.arange(len(hs)), Sequences.of(hs, lengths).lengths - 1]


class Encoder(Layer):
    """Gives each sequence's last state. `hs` holds them all."""

    _gathers_weights = True

    def __init__(self, vocab_size: int, wordvec_size: int, hidden_size: int, *, dtype: DTypeLike = np.float32) -> None:
        init = Initializer(dtype)
        self.embed = init.embedding(vocab_size, wordvec_size, hidden_size)
        self.lstm = TimeLSTM(*init.cell(wordvec_size, hidden_size, 4))
        self.hs: Array | None = None

    def _states(self, xs: ArrayLike, lengths: ArrayLike | None) -> Array:
        return self.lstm.forward(self.embed.forward(xs), **given(lengths=lengths))

    def forward(self, xs: ArrayLike, lengths: ArrayLike | None = None) -> Array:
        """ids (N, S) -> (N, H)"""
        hs = self.hs = self._states(xs, lengths)
        last = last_steps(hs, lengths)
        self.save_for_backward(last)
        return hs[last].copy()

    def backward(self, dh: ArrayLike) -> None:
        last = self.saved_for_backward()
        assert self.hs is not None
        dhs = np.zeros_like(self.hs)
        dhs[last] = checks.floats("dh", dh, self.hs.shape[::2], self.hs)
        self.embed.backward(self.lstm.backward(dhs))


class AttentionEncoder(Encoder):
    """Gives every state."""

    def forward(self, xs: ArrayLike, lengths: ArrayLike | None = None) -> Array:
        """ids (N, S) -> (N, S, H)"""
        hs = self._states(xs, lengths)
        self.save_for_backward()
        return hs

    def backward(self, dhs: ArrayLike) -> None:
        if self.ran_at:  # a subclass with its own forward saves nothing
            self.saved_for_backward()
        self.embed.backward(self.lstm.backward(dhs))
