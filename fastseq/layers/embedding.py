"""Layers over the rows of a table."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array, Backend
from fastseq.backends.devices import array_module, on_device_of
from fastseq.layers.base import Layer, as_rows, as_weight, list_entry
from fastseq.layers.sequences import Sequences, checked_seq
from fastseq.optim.sparse import SparseGradient


def check_rows(name: str, ids: Array, W: Array) -> None:
    checks.ids(name, ids, len(W), limit=f"the embedding has {len(W)} rows")


def table_rows(name: str, ids: Array, W: Array) -> Array:
    """A flat copy of the ids, checked, that counts from 0, on the device of W."""
    if not isinstance(ids, np.ndarray):
        complaint = f"holds id {{}}, but the embedding has {len(W)} rows"
        return checks.later(name, ids, W, -len(W), len(W), IndexError, complaint)
    rows = checks.index_copy(ids)
    if np.maximum.reduce(rows.view(np.uint64), initial=0) >= len(W):  # seen unsigned, a negative id is too large
        check_rows(name, ids, W)
        rows[rows < 0] += len(W)
    return on_device_of(W, rows)


class TableLayer(Layer):
    """A layer over the rows of W, which is (V, D). Negative ids count from the end."""

    W = list_entry("params", 0)

    def __init__(self, W: Array) -> None:
        checks.weight("W", W)
        super().__init__(W=W)

    def _check_weights(self) -> list[Array]:
        return [as_weight("W", self._own_params[0], ("V", "D"))]


class Bags(NamedTuple):
    """Rows of W in N bags of K, each with a weight."""

    backend: Backend
    W: Array
    ids: Array  # (N, K)
    weights: Array | None = None  # (N, K)
    h: Array | None = None  # (N, D), which each bag's rows were multiplied with

    def scatter(self, layer: Layer, weights: Array, x: Array) -> None:
        """Writes the layer's gradient: each row gathers its weight times its bag's x."""
        (dW,) = layer._gradients([self.W])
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


class LookupLayer(TableLayer):
    uses_cache = True
    _takes_ids = True

    def _look_up(self, name: str, ids: Array) -> Array:
        (W,) = self._weights()
        backend = backend_for(W)
        rows = table_rows(name, ids, W)
        self._keep(LookedUp(backend, W, name, ids, rows))
        return backend.embedding_forward(W, rows).reshape(*ids.shape, W.shape[1])

    def backward(self, dout: ArrayLike) -> None:
        last: LookedUp = self._recall()
        dout = checks.floats("dout", dout, (*last.ids.shape, last.W.shape[1]), last.W)
        # The gradient goes to the ids as forward saw them, but a corrupted batch is still reported.
        check_rows(f"{last.name}, changed since forward,", last.ids, last.W)
        (dW,) = self._gradients([last.W])
        if isinstance(dW, SparseGradient):
            ones = np.ones((len(last.rows), 1), dout.dtype)
            dW.scatter(last.backend, last.rows[:, None], ones, as_rows(dout))
        elif dW is not None:
            last.backend.embedding_backward(last.rows, as_rows(dout), dW)


class Embedding(LookupLayer):
    """Looks up rows of W (V, D). Negative ids count from the end."""

    idx: Array | None = None  # the last ids

    def forward(self, idx: ArrayLike, *, seq: Sequences | None = None) -> Array:
        """One id, or ids of any shape -> (..., D): W[idx]"""
        self.idx = checks.integers("idx", idx)
        return self._look_up("idx", self.idx)


class TimeEmbedding(LookupLayer):
    """Looks up rows of W (V, D) at every step. Negative ids count from the end."""

    _needs_steps = True

    def forward(self, xs: ArrayLike, *, seq: Sequences | None = None) -> Array:
        """(N, T) -> (N, T, D), or with `seq` (R,) -> (R, D): W[xs]"""
        return self._look_up("xs", checks.integers("xs", xs, ("N", "T") if seq is None else (checked_seq(seq).rows,)))


class EmbeddingMean(TableLayer):
    """The mean of C rows of W for each example."""

    def forward(self, contexts: ArrayLike) -> Array:
        """ids (N, C) -> (N, D)"""
        (W,) = self._weights()
        contexts = checks.integers("contexts", contexts, ("N", "C"))
        ids = table_rows("contexts", contexts, W).reshape(contexts.shape)
        shares = array_module(W).full(ids.shape, 1 / max(contexts.shape[1], 1), W.dtype)
        self._keep(Bags(backend_for(W), W, ids, shares))
        return backend_for(W).bag_sums(W, ids, shares)

    def backward(self, dout: ArrayLike) -> None:
        bags = self._recall()
        bags.scatter(self, bags.weights, checks.floats("dout", dout, (len(bags.ids), bags.W.shape[1]), bags.W))


class EmbeddingDot(TableLayer):
    """Each row of h times the row of W (V, D) that its id picks."""

    def forward(self, h: ArrayLike, idx: ArrayLike) -> Array:
        """h (N, D) and ids (N,) -> (N,): h[n] . W[idx[n]]"""
        (W,) = self._weights()
        h = checks.floats("h", h, ("N", W.shape[1]), W)
        ids = table_rows("idx", checks.integers("idx", idx, h.shape[:1]), W)[:, None]
        self._keep(Bags(backend_for(W), W, ids, h=h))
        return backend_for(W).bag_dots(W, ids, h).reshape(len(h))

    def backward(self, dout: ArrayLike) -> Array:
        bags = self._recall()
        dout = checks.floats("dout", dout, like=bags.W)
        if dout.shape != bags.ids.shape:
            checks.shape("dout", dout, bags.h.shape[:1])
        dout = dout.reshape(bags.ids.shape)
        bags.scatter(self, dout, bags.h)
        return bags.backend.bag_sums(bags.W, bags.ids, dout)
