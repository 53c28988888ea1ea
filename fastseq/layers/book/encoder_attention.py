"""A decoder's attention over an encoder's states, which serve as both keys and values, with unscaled scores.

N is the batch, S the source length, T the decoder's steps and H the width.
"""

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array, AttentionProblem
from fastseq.backends.devices import array_module
from fastseq.layers.activation import softmax, softmax_gradient
from fastseq.layers.base import Layer, as_rows

SHORT_SOURCE = 128  # up to this length the CPU saves the weights; past it they are rebuilt from the inputs


class EncoderAttentionLayer(Layer):
    def __init__(self) -> None:
        super().__init__()

    def _attend(self, source: Array, queries: Array, lengths: ArrayLike | None) -> Array:
        """(N, S, H) and (N, T, H) -> the contexts (N, T, H)"""
        (N, T, H), S, mask = queries.shape, source.shape[1], None
        if lengths is not None:
            xp = array_module(source)
            real = xp.arange(S) < checks.lengths(lengths, N, S, source)[:, None]
            mask = xp.broadcast_to(real[:, None, None], (N, 1, T, S))
        backend, keys, self._saved = backend_for(source), source[:, None], None
        out = backend.empty((N, 1, T, H), source)
        saved = backend.attention_forward(AttentionProblem(queries[:, None], keys, keys, 1.0, False, mask), out)
        self._saved = source, queries.shape, backend, saved
        return out[:, 0]

    def _step_weights(self) -> list[Array]:
        *_, backend, saved = self._saved
        return list(backend.attention_weights(saved)[:, 0].swapaxes(0, 1))

    def _attend_backward(self, dout: Array) -> tuple[Array, Array]:
        source, _, backend, saved = self._saved
        dq, dsource = backend.empty(dout.shape, source), backend.empty(source.shape, source)
        backend.attention_backward(saved, dout[:, None], dq[:, None], dsource[:, None], None)
        return dsource, dq


class TimeAttention(EncoderAttentionLayer):
    """hs_enc (N, S, H) and hs_dec (N, T, H) give contexts (N, T, H)."""

    @cached_property
    def attention_weights(self) -> list[Array] | None:
        """T arrays (N, S), of the last forward. Training never reads them, so they are made at first use."""
        return None if self._saved is None else self._step_weights()

    def forward(self, hs_enc: ArrayLike, hs_dec: ArrayLike, lengths: ArrayLike | None = None) -> Array:
        """Source steps past `lengths` get no attention."""
        hs_enc = checks.floats("hs_enc", hs_enc, ("N", "S", "H"))
        hs_dec = checks.floats("hs_dec", hs_dec, (len(hs_enc), "T", hs_enc.shape[2]), hs_enc)
        vars(self).pop("attention_weights", None)
        if hs_enc.shape[1] > SHORT_SOURCE or not isinstance(hs_enc, np.ndarray):
            hs_enc, hs_dec = hs_enc.copy(), hs_dec.copy()  # the caller may edit theirs before reading the weights
        return self._attend(hs_enc, hs_dec, lengths)

    def backward(self, dout: ArrayLike) -> tuple[Array, Array]:
        """-> dhs_enc, dhs_dec"""
        source, shape, *_ = self._recall()
        return self._attend_backward(checks.floats("dout", dout, shape, source))


class Attention(EncoderAttentionLayer):
    """hs (N, S, H) and h (N, H) give a context (N, H). `attention_weight` is (N, S)."""

    attention_weight: Array | None = None

    def forward(self, hs: ArrayLike, h: ArrayLike) -> Array:
        hs = checks.floats("hs", hs, ("N", "S", "H"))
        out = self._attend(hs, checks.floats("h", h, hs.shape[::2], hs)[:, None], None)
        (self.attention_weight,) = self._step_weights()
        return out[:, 0]

    def backward(self, dout: ArrayLike) -> tuple[Array, Array]:
        """-> dhs, dh"""
        source, shape, *_ = self._recall()
        dhs, dh = self._attend_backward(checks.floats("dout", dout, shape[::2], source)[:, None])
        return dhs, dh[:, 0]


def _as_bags(hs: Array) -> tuple[Array, Array]:
    """The states as a table (N S, H), and each sequence's rows of it, (N, S)."""
    N, S, _ = hs.shape
    return as_rows(hs), array_module(hs).arange(N * S, dtype="int64").reshape(N, S)


class AttentionWeight(Layer):
    """The first half of `Attention`: hs (N, S, H) and h (N, H) give weights (N, S)."""

    def __init__(self) -> None:
        super().__init__()

    def forward(self, hs: ArrayLike, h: ArrayLike) -> Array:
        hs = checks.floats("hs", hs, ("N", "S", "H"))
        h = checks.floats("h", h, hs.shape[::2], hs)
        weights = softmax(backend_for(hs).bag_dots(*_as_bags(hs), h))
        self._saved = hs, h, weights
        return weights.copy()

    def backward(self, da: ArrayLike) -> tuple[Array, Array]:
        """-> dhs, dh"""
        hs, h, weights = self._recall()
        dscores = softmax_gradient(weights, checks.floats("da", da, weights.shape, hs))
        return dscores[:, :, None] * h[:, None], backend_for(hs).bag_sums(*_as_bags(hs), dscores)


class WeightSum(Layer):
    """The second half of `Attention`: hs (N, S, H) and weights (N, S) give a context (N, H)."""

    def __init__(self) -> None:
        super().__init__()

    def forward(self, hs: ArrayLike, a: ArrayLike) -> Array:
        hs = checks.floats("hs", hs, ("N", "S", "H"))
        a = checks.floats("a", a, hs.shape[:2], hs)
        self._saved = hs, a
        return backend_for(hs).bag_sums(*_as_bags(hs), a)

    def backward(self, dc: ArrayLike) -> tuple[Array, Array]:
        """-> dhs, da"""
        hs, a = self._recall()
        dc = checks.floats("dc", dc, hs.shape[::2], hs)
        return a[:, :, None] * dc[:, None], backend_for(hs).bag_dots(*_as_bags(hs), dc)
