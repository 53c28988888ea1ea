"""XLNet's content stream and query stream, packed together so that they pass through the blocks as one input."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import on_device_of, to_cpu
from fastseq.layers.base import Layer
from fastseq.layers.helpers import copied, list_entry
from fastseq.layers.sequences import Sequences, checked_seq, steps_or_rows


class TwoStreams(Sequences):
    """The `seq` for XLNet's two-stream attention.

    It describes a batch of shape (N, T + P). Each sequence has its T tokens (the content stream), followed by one query
    for each token that is to be predicted (the query stream). P is the largest number of such targets in a sequence.

    A token sees the tokens whose `order` is at most its own. A query has its target's position, but sees only the
    tokens of a lower order, so it never sees the target itself.

    Parameters
    ----------
    mask : array of shape (N, T)
        True or 1 at real tokens, and false or 0 at padding.
    segments : int array of shape (N, T), optional
        The segment of each token. Attention only checks whether two segments are equal. By default all are 0.
    order : int array of shape (N, T), optional
        0 at context tokens, which are visible to all. The targets are numbered from 1, in the order in which they are
        predicted. By default there are no targets.

    Attributes
    ----------
    targets : bool array of shape (N, T)
        Which tokens are targets.
    is_query : bool array of shape (R,)
        Which of the packed tokens are queries.

    See Also
    --------
    TwoWayAttention : The attention layer that takes this `seq`.
    QueryStart : Gives the queries their input vector.
    """

    def __init__(self, mask: ArrayLike, segments: ArrayLike | None = None, order: ArrayLike | None = None) -> None:
        tokens = Sequences.masked(mask)
        real = to_cpu(checks.array("mask", mask)).astype(bool)
        N, T = tokens.shape
        ranks = _real_part("order", order, real)
        if (ranks < 0).any():
            raise ValueError(f"order holds {ranks.min()}, but must be 0 at context, and 1 or more at a target")
        self.targets = ranks > 0  # (N, T)
        counts = self.targets.sum(axis=1)
        P = int(counts.max(initial=0))
        target_steps = np.argsort(~self.targets, axis=1, kind="stable")[:, :P]
        self.steps = np.hstack([np.tile(np.arange(T), (N, 1)), target_steps])  # (N, T + P), as are the next three
        self.real = np.hstack([real, np.arange(P) < counts[:, None]])
        self.segments = self.spread(_real_part("segments", segments, real))
        reach = self.spread(ranks) - (np.arange(T + P) >= T)
        self.visible = real[:, None] & (ranks[:, None] <= reach[..., None])  # (N, T + P, T)
        self._lay_out(self.real.sum(axis=1), T + P)
        self._indices = np.flatnonzero(self.real)
        self.positions = self.pack(self.steps)
        self.is_query = self.real.nonzero()[1] >= T  # (R,)

    def spread(self, xs: ArrayLike) -> Array:
        """Extend ids or labels `xs` from (N, T) to (N, T + P), ready for `pack`.

        Each query gets the value of its target.
        """
        return np.take_along_axis(to_cpu(checks.integers("xs", xs, self.targets.shape)), self.steps, axis=1)

    @classmethod
    def _from(cls, seq: Sequences) -> "TwoStreams":
        if isinstance(seq, TwoStreams):
            return seq
        real = np.zeros(seq.shape, bool)
        real.flat[seq._indices] = True
        return cls(real)


def _real_part(name: str, values: ArrayLike | None, real: Array) -> Array:
    given: Any = 0 if values is None else to_cpu(checks.integers(name, values, real.shape)).astype(np.int64)
    return np.where(real, given, 0)


class QueryStart(Layer):
    """The input of XLNet's query stream: one learned vector, which replaces the embedding of each query.

    ::

        y = w    at the queries of a TwoStreams
        y = x    at all other tokens

    Parameters
    ----------
    w : array of shape (D,)
        The vector that every query starts from.
    """

    w = list_entry("params", 0)

    def __init__(self, w: Array) -> None:
        checks.weight("w", w, ("D",))
        super().__init__(w=w)

    def forward(self, xs: ArrayLike, *, seq: Sequences | None = None) -> Array:
        """Return a copy of the packed tokens `xs` (R, D) in which each query of `seq` is `w`.

        If `seq` is not a `TwoStreams`, it has no queries, so nothing changes. Without `seq`, `xs` is (N, T, D).
        """
        (w,) = self._weights()
        out = copied(steps_or_rows("xs", xs, seq, len(w), w))
        is_query = getattr(seq and checked_seq(seq), "is_query", [])
        queries = on_device_of(w, np.flatnonzero(is_query))
        out[queries] = w
        self.save_for_backward((queries, out.shape))
        return out

    def backward(self, dout: ArrayLike) -> Array:
        """Fill `grads`, and return the gradient of `xs` given `dout` of the same shape. It is zero at the queries."""
        queries, shape = self.saved_for_backward()
        (w,) = self._weights()
        dx = copied(checks.floats("dout", dout, shape, w))
        (dw,) = self._gradients(1)
        if dw is not None:
            dw[...] = dx[queries].reshape(-1, len(w)).sum(axis=0)
        dx[queries] = 0
        return dx
