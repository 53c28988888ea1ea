"""Layers that look up rows of an embedding matrix."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array, Backend
from fastseq.backends.devices import array_module, on_device_of
from fastseq.layers.base import Layer
from fastseq.layers.helpers import as_rows, list_entry
from fastseq.layers.sequences import Sequences, checked_seq
from fastseq.optim.sparse import SparseGradient


def check_ids(name: str, ids: Array, W: Array) -> None:
    checks.ids(name, ids, len(W), limit=f"the embedding has {len(W)} rows")


def checked_ids(name: str, ids: Array, W: Array) -> Array:
    """A checked, flat copy of the ids on the device of W, in which negative ids have been wrapped around."""
    if not isinstance(ids, np.ndarray):
        complaint = f"holds id {{}}, but the embedding has {len(W)} rows"
        return checks.later(name, ids, W, -len(W), len(W), IndexError, complaint)
    rows = checks.index_copy(ids)
    if np.maximum.reduce(rows.view(np.uint64), initial=0) >= len(W):  # seen unsigned, a negative id is too large
        check_ids(name, ids, W)
        rows[rows < 0] += len(W)
    return on_device_of(W, rows)


class EmbeddingLayer(Layer):
    """A layer over the rows of W, which is (V, D). Negative ids count from the end."""

    W = list_entry("params", 0)

    def __init__(self, W: Array) -> None:
        checks.weight("W", W, ("V", "D"))
        super().__init__(W=W)


class Bags(NamedTuple):
    """Rows of W in N bags of K, each with a weight."""

    backend: Backend
    W: Array
    ids: Array  # (N, K)
    weights: Array | None = None  # (N, K)
    h: Array | None = None  # (N, D), which each bag's rows were multiplied with

    def scatter(self, layer: Layer, weights: Array, x: Array) -> None:
        """Writes the layer's gradient: each row of W gets the sum of its weights times their bags' x."""
        (dW,) = layer._gradients(1)
        if isinstance(dW, SparseGradient):
            dW.scatter(self.backend, self.ids, weights, x)
        elif dW is not None:
            self.backend.bag_scatter(self.ids, weights, x, dW)


class LookedUp(NamedTuple):
    backend: Backend
    W: Array
    name: str
    ids: Array  # the caller's own
    rows: Array


class LookupLayer(EmbeddingLayer):
    takes_ids = True
    _reads_compressed = True

    def _look_up(self, name: str, ids: Array) -> Array:
        (W,) = self._weights()
        backend = backend_for(W)
        rows = checked_ids(name, ids, W)
        self.save_for_backward(LookedUp(backend, W, name, ids, rows))
        return backend.embedding_forward(W, rows).reshape(*ids.shape, W.shape[1])

    def backward(self, dout: ArrayLike) -> None:
        last: LookedUp = self.saved_for_backward()
        dout = checks.floats("dout", dout, (*last.ids.shape, last.W.shape[1]), last.W)
        # The gradient goes to the ids as forward saw them, but a corrupted batch is still reported.
        check_ids(f"{last.name}, changed since forward,", last.ids, last.W)
        (dW,) = self._gradients(1)
        if isinstance(dW, SparseGradient):
            ones = np.ones((len(last.rows), 1), dout.dtype)
            dW.scatter(last.backend, last.rows[:, None], ones, as_rows(dout))
        elif dW is not None:
            last.backend.embedding_backward(last.rows, as_rows(dout), dW)


class Embedding(LookupLayer):
    """Looks up rows of W (V, D). Negative ids count from the end."""

    uses_cache = True
    idx: Array | None = None  # the last ids

    def forward(self, idx: ArrayLike, *, seq: Sequences | None = None) -> Array:
        """One id, or ids of any shape -> (..., D): W[idx]"""
        self.idx = checks.integers("idx", idx)
        return self._look_up("idx", self.idx)


class TimeEmbedding(LookupLayer):
    """Looks up rows of W (V, D) at every step. Negative ids count from the end."""

    uses_cache = True

    def forward(self, xs: ArrayLike, *, seq: Sequences | None = None) -> Array:
        """(N, T) -> (N, T, D), or with `seq` (R,) -> (R, D): W[xs]"""
        return self._look_up("xs", checks.integers("xs", xs, ("N", "T") if seq is None else (checked_seq(seq).rows,)))


class EmbeddingMean(EmbeddingLayer):
    """The mean of C rows of W for each example."""

    def forward(self, contexts: ArrayLike) -> Array:
        """ids (N, C) -> (N, D)"""
        (W,) = self._weights()
        contexts = checks.integers("contexts", contexts, ("N", "C"))
        ids = checked_ids("contexts", contexts, W).reshape(contexts.shape)
        shares = array_module(W).full(ids.shape, 1 / max(contexts.shape[1], 1), W.dtype)
        self.save_for_backward(Bags(backend_for(W), W, ids, shares))
        return backend_for(W).bag_sums(W, ids, shares)

    def backward(self, dout: ArrayLike) -> None:
        bags = self.saved_for_backward()
        bags.scatter(self, bags.weights, checks.floats("dout", dout, (len(bags.ids), bags.W.shape[1]), bags.W))


class EmbeddingDot(EmbeddingLayer):
    """Each row of h times the row of W (V, D) that its id picks."""

    def forward(self, h: ArrayLike, idx: ArrayLike) -> Array:
        """h (N, D) and ids (N,) -> (N,): h[n] . W[idx[n]]"""
        (W,) = self._weights()
        h = checks.floats("h", h, ("N", W.shape[1]), W)
        ids = checked_ids("idx", checks.integers("idx", idx, h.shape[:1]), W)[:, None]
        self.save_for_backward(Bags(backend_for(W), W, ids, h=h))
        return backend_for(W).bag_dots(W, ids, h).reshape(len(h))

    def backward(self, dout: ArrayLike) -> Array:
        bags = self.saved_for_backward()
        dout = checks.floats("dout", dout, like=bags.W)
        if dout.shape != bags.ids.shape:
            checks.shape("dout", dout, bags.h.shape[:1])
        dout = dout.reshape(bags.ids.shape)
        bags.scatter(self, dout, bags.h)
        return bags.backend.bag_sums(bags.W, bags.ids, dout)
