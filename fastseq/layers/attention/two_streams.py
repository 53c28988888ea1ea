"""XLNet's two streams as one set of packed tokens, which go through the blocks together."""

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
    """The `seq` of a batch (N, T + P): its tokens, and then a query for each of its targets, which are up to P.

    `order` (N, T) is 0 at a token that all may see, and counts the targets from 1 in the order of their prediction. A
    token sees those of its own order or lower. A query stands at its target's step, and sees only lower ones.
    `segments` (N, T) are integers, of which attention asks only whether two are equal.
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
        """Ids or labels (N, T) -> (N, T + P), where a query has its target's"""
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
    """Gives each query of a `TwoStreams` the vector w (D,), in place of its token's embedding."""

    w = list_entry("params", 0)

    def __init__(self, w: Array) -> None:
        checks.weight("w", w, ("D",))
        super().__init__(w=w)

    def forward(self, xs: ArrayLike, *, seq: Sequences | None = None) -> Array:
        """The rows of `seq`, or (N, T, D), which has no queries -> the same"""
        (w,) = self._weights()
        out = copied(steps_or_rows("xs", xs, seq, len(w), w))
        is_query = getattr(seq and checked_seq(seq), "is_query", [])
        queries = on_device_of(w, np.flatnonzero(is_query))
        out[queries] = w
        self.save_for_backward((queries, out.shape))
        return out

    def backward(self, dout: ArrayLike) -> Array:
        queries, shape = self.saved_for_backward()
        (w,) = self._weights()
        dx = copied(checks.floats("dout", dout, shape, w))
        (dw,) = self._gradients(1)
        if dw is not None:
            dw[...] = dx[queries].reshape(-1, len(w)).sum(axis=0)
        dx[queries] = 0
        return dx
