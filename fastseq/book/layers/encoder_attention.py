"""A decoder's attention over an encoder's states, which serve as both keys and values, with unscaled scores.

N is the batch, S the source length, T the decoder's steps and H the width.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array, AttentionProblem, Backend, Saved
from fastseq.backends.devices import array_module
from fastseq.layers.activation import softmax, softmax_gradient
from fastseq.layers.base import Layer
from fastseq.layers.helpers import as_rows
from fastseq.layers.modes import saves_for_backward

SHORT_SOURCE = 128  # up to this length the CPU saves the weights; past it they are rebuilt from the inputs


class Attended(NamedTuple):
    backend: Backend
    saved: Saved
    source: Array
    shape: tuple[int, ...]  # of the contexts

    def step_weights(self) -> list[Array]:
        return list(self.backend.attention_weights(self.saved)[:, 0].swapaxes(0, 1))


class EncoderAttentionLayer(Layer):
    def _attend(self, source: Array, queries: Array, lengths: ArrayLike | None) -> tuple[Array, Attended]:
        """(N, S, H) and (N, T, H) -> the contexts (N, T, H), and what was saved"""
        N, T, H = queries.shape
        S = source.shape[1]
        mask = None
        if lengths is not None:
            xp = array_module(source)
            real = xp.arange(S) < checks.lengths(lengths, N, S, source)[:, None]
            mask = xp.broadcast_to(real[:, None, None], (N, 1, T, S))
        backend = backend_for(source)
        keys = source[:, None]
        self.save_for_backward(None)  # frees its arrays for reuse
        out = backend.empty((N, 1, T, H), source)
        saved = backend.attention_forward(AttentionProblem(queries[:, None], keys, keys, 1.0, False, mask), out)
        attended = Attended(backend, saved, source, queries.shape)
        self.save_for_backward(attended)
        return out[:, 0], attended

    def _attend_backward(self, last: Attended, dout: Array) -> tuple[Array, Array]:
        """-> dsource, dqueries"""
        dq = last.backend.empty(dout.shape, last.source)
        dsource = last.backend.empty(last.source.shape, last.source)
        last.backend.attention_backward(last.saved, dout[:, None], dq[:, None], dsource[:, None], None)
        return dsource, dq


class TimeAttention(EncoderAttentionLayer):
    """Each step of a decoder attends to all those of an encoder."""

    @cached_property
    def attention_weights(self) -> list[Array] | None:
        """T arrays (N, S), of the last forward. Training never reads them, so they are made at first use."""
        return None if self._saved is None else self._saved.step_weights()

    def forward(self, hs_enc: ArrayLike, hs_dec: ArrayLike, lengths: ArrayLike | None = None) -> Array:
        """hs_enc (N, S, H) and hs_dec (N, T, H) -> contexts (N, T, H). Source steps past `lengths` get no attention."""
        hs_enc = checks.floats("hs_enc", hs_enc, ("N", "S", "H"))
        hs_dec = checks.floats("hs_dec", hs_dec, (len(hs_enc), "T", hs_enc.shape[2]), hs_enc)
        vars(self).pop("attention_weights", None)
        if saves_for_backward() and (hs_enc.shape[1] > SHORT_SOURCE or not isinstance(hs_enc, np.ndarray)):
            hs_enc = hs_enc.copy()  # the caller may edit theirs before reading the weights
            hs_dec = hs_dec.copy()
        contexts, attended = self._attend(hs_enc, hs_dec, lengths)
        if not saves_for_backward():  # nothing is left to make them from later
            self.attention_weights = attended.step_weights()
        return contexts

    def backward(self, dout: ArrayLike) -> tuple[Array, Array]:
        """-> dhs_enc, dhs_dec"""
        last: Attended = self.saved_for_backward()
        return self._attend_backward(last, checks.floats("dout", dout, last.shape, last.source))


class Attention(EncoderAttentionLayer):
    """One step of `TimeAttention`. `attention_weight` is (N, S)."""

    attention_weight: Array | None = None

    def forward(self, hs: ArrayLike, h: ArrayLike) -> Array:
        """hs (N, S, H) and h (N, H) -> a context (N, H): softmax(hs h) hs"""
        hs = checks.floats("hs", hs, ("N", "S", "H"))
        contexts, attended = self._attend(hs, checks.floats("h", h, hs.shape[::2], hs)[:, None], None)
        (self.attention_weight,) = attended.step_weights()
        return contexts[:, 0]

    def backward(self, dout: ArrayLike) -> tuple[Array, Array]:
        """-> dhs, dh"""
        last: Attended = self.saved_for_backward()
        dout = checks.floats("dout", dout, last.source.shape[::2], last.source)
        dhs, dh = self._attend_backward(last, dout[:, None])
        return dhs, dh[:, 0]


def _as_bags(hs: Array) -> tuple[Array, Array]:
    """The states as a table (N S, H), and each sequence's rows of it, (N, S)."""
    N, S, _ = hs.shape
    return as_rows(hs), array_module(hs).arange(N * S, dtype="int64").reshape(N, S)


class AttentionWeight(Layer):
    """The first half of `Attention`: hs (N, S, H) and h (N, H) give weights (N, S)."""

    def forward(self, hs: ArrayLike, h: ArrayLike) -> Array:
        hs = checks.floats("hs", hs, ("N", "S", "H"))
        h = checks.floats("h", h, hs.shape[::2], hs)
        weights = softmax(backend_for(hs).bag_dots(*_as_bags(hs), h))
        self.save_for_backward((hs, weights, h))
        return weights.copy()

    def backward(self, da: ArrayLike) -> tuple[Array, Array]:
        """-> dhs, dh"""
        hs, weights, h = self.saved_for_backward()
        dscores = softmax_gradient(weights, checks.floats("da", da, weights.shape, hs))
        return dscores[:, :, None] * h[:, None], backend_for(hs).bag_sums(*_as_bags(hs), dscores)


class WeightSum(Layer):
    """The second half of `Attention`: hs (N, S, H) and weights (N, S) give a context (N, H)."""

    def forward(self, hs: ArrayLike, a: ArrayLike) -> Array:
        hs = checks.floats("hs", hs, ("N", "S", "H"))
        a = checks.floats("a", a, hs.shape[:2], hs)
        self.save_for_backward((hs, a))
        return backend_for(hs).bag_sums(*_as_bags(hs), a)

    def backward(self, dc: ArrayLike) -> tuple[Array, Array]:
        """-> dhs, da"""
        hs, a = self.saved_for_backward()
        dc = checks.floats("dc", dc, hs.shape[::2], hs)
        return a[:, :, None] * dc[:, None], backend_for(hs).bag_dots(*_as_bags(hs), dc)
