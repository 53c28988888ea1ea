"""A decoder's attention over an encoder's hidden states, which serve as both keys and values. Scores are not scaled.

N is the batch size, S the number of source steps, T the number of decoder steps and H the hidden width.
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
        """Attend from `queries` (N, T, H) to `source` (N, S, H). Return the contexts (N, T, H), and what was saved."""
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
        """Return ``(dsource, dqueries)``."""
        dq = last.backend.empty(dout.shape, last.source)
        dsource = last.backend.empty(last.source.shape, last.source)
        last.backend.attention_backward(last.saved, dout[:, None], dq[:, None], dsource[:, None], None)
        return dsource, dq


class TimeAttention(EncoderAttentionLayer):
    """Attention from every step of a decoder to all the hidden states of an encoder.

    The encoder's hidden states are both the keys and the values, and the attention scores are not scaled. The layer has
    no weights. For each example::

        a = softmax(hs_dec @ hs_enc.T)
        contexts = a @ hs_enc

    See Also
    --------
    Attention : The same for a single decoder step.
    MultiHeadAttention : The attention of a Transformer.

    Examples
    --------
    >>> attention = fastseq.TimeAttention()
    >>> hs_enc, hs_dec = np.random.randn(2, 7, 16), np.random.randn(2, 5, 16)
    >>> attention.forward(hs_enc, hs_dec).shape
    (2, 5, 16)
    >>> np.array(attention.attention_weights).shape
    (5, 2, 7)
    """

    @cached_property
    def attention_weights(self) -> list[Array] | None:
        """The attention weights of the last `forward`, as a list of T arrays of shape (N, S).

        They are computed when they are first read, so read them before copying the layer. Decoding runs one step at a
        time, and leaves only the weights of its last step. For the whole attention map, run the model's `forward` on
        the generated output.
        """
        return None if self._saved is None else self._saved.step_weights()

    def forward(self, hs_enc: ArrayLike, hs_dec: ArrayLike, lengths: ArrayLike | None = None) -> Array:
        """Return a context vector for each decoder step.

        Parameters
        ----------
        hs_enc : array of shape (N, S, H)
            The encoder's hidden states.
        hs_dec : array of shape (N, T, H)
            The decoder's hidden states.
        lengths : int array of shape (N,), optional
            The number of real steps in each sequence of `hs_enc`. The padding after them gets no attention, and has no
            effect even if it is NaN.

        Returns
        -------
        array of shape (N, T, H)
        """
        hs_enc = checks.floats("hs_enc", hs_enc, ("N", "S", "H"))
        hs_dec = checks.floats("hs_dec", hs_dec, (len(hs_enc), "T", hs_enc.shape[2]), hs_enc)
        vars(self).pop("attention_weights", None)
        if saves_for_backward() and (hs_enc.shape[1] > SHORT_SOURCE or not isinstance(hs_enc, np.ndarray)):
            hs_enc = hs_enc.copy()  # the caller may edit theirs before reading the weights
            hs_dec = hs_dec.copy()
        contexts, attended = self._attend(hs_enc, hs_dec, lengths)
        if not saves_for_backward():  # nothing is saved from which to compute them later
            self.attention_weights = attended.step_weights()
        return contexts

    def backward(self, dout: ArrayLike) -> tuple[Array, Array]:
        """Return ``(dhs_enc, dhs_dec)`` given `dout` (N, T, H)."""
        last: Attended = self.saved_for_backward()
        return self._attend_backward(last, checks.floats("dout", dout, last.shape, last.source))


class Attention(EncoderAttentionLayer):
    """Attention from one decoder step to all the hidden states of an encoder.

    It equals `AttentionWeight` followed by `WeightSum`, and has no weights. For each example::

        a = softmax(hs @ h)
        context = a @ hs

    Attributes
    ----------
    attention_weight : array of shape (N, S) or None
        The attention weights of the last `forward`.

    See Also
    --------
    TimeAttention : The same for all decoder steps at once.
    """

    attention_weight: Array | None = None

    def forward(self, hs: ArrayLike, h: ArrayLike) -> Array:
        """Return the context (N, H), given the encoder's hidden states `hs` (N, S, H) and the decoder's `h` (N, H)."""
        hs = checks.floats("hs", hs, ("N", "S", "H"))
        contexts, attended = self._attend(hs, checks.floats("h", h, hs.shape[::2], hs)[:, None], None)
        (self.attention_weight,) = attended.step_weights()
        return contexts[:, 0]

    def backward(self, dout: ArrayLike) -> tuple[Array, Array]:
        """Return ``(dhs, dh)`` given `dout` (N, H)."""
        last: Attended = self.saved_for_backward()
        dout = checks.floats("dout", dout, last.source.shape[::2], last.source)
        dhs, dh = self._attend_backward(last, dout[:, None])
        return dhs, dh[:, 0]


def _as_bags(hs: Array) -> tuple[Array, Array]:
    """Return the hidden states as a matrix (N * S, H), and each sequence's indices into it, (N, S)."""
    N, S, _ = hs.shape
    return as_rows(hs), array_module(hs).arange(N * S, dtype="int64").reshape(N, S)


class AttentionWeight(Layer):
    """The first half of `Attention`, which computes how much weight each source step gets.

    For each example::

        a[s] = exp(hs[s] @ h) / sum(exp(hs @ h))
    """

    def forward(self, hs: ArrayLike, h: ArrayLike) -> Array:
        """Return the weights (N, S), given the encoder's hidden states `hs` (N, S, H) and the decoder's `h` (N, H)."""
        hs = checks.floats("hs", hs, ("N", "S", "H"))
        h = checks.floats("h", h, hs.shape[::2], hs)
        weights = softmax(backend_for(hs).bag_dots(*_as_bags(hs), h))
        self.save_for_backward((hs, weights, h))
        return weights.copy()

    def backward(self, da: ArrayLike) -> tuple[Array, Array]:
        """Return ``(dhs, dh)`` given `da` (N, S)."""
        hs, weights, h = self.saved_for_backward()
        dscores = softmax_gradient(weights, checks.floats("da", da, weights.shape, hs))
        return dscores[:, :, None] * h[:, None], backend_for(hs).bag_sums(*_as_bags(hs), dscores)


class WeightSum(Layer):
    """The second half of `Attention`, which computes a weighted sum of the encoder's hidden states.

    For each example::

        context = sum(a[s] * hs[s] for s in range(S))
    """

    def forward(self, hs: ArrayLike, a: ArrayLike) -> Array:
        """Return the context (N, H), given the encoder's hidden states `hs` (N, S, H) and their weights `a` (N, S)."""
        hs = checks.floats("hs", hs, ("N", "S", "H"))
        a = checks.floats("a", a, hs.shape[:2], hs)
        self.save_for_backward((hs, a))
        return backend_for(hs).bag_sums(*_as_bags(hs), a)

    def backward(self, dc: ArrayLike) -> tuple[Array, Array]:
        """Return ``(dhs, da)`` given `dc` (N, H)."""
        hs, a = self.saved_for_backward()
        dc = checks.floats("dc", dc, hs.shape[::2], hs)
        return a[:, :, None] * dc[:, None], backend_for(hs).bag_dots(*_as_bags(hs), dc)
