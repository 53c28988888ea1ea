import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module, on_device_of
from fastseq.layers.base import Layer, as_rows, as_weight, list_entry

_OWNER = "the embedding has {} rows"


def table_rows(name: str, ids: Array, W: Array) -> Array:
    """A flat copy of the ids, checked, that counts from 0, on the device of W."""
    if not isinstance(ids, np.ndarray):
        return checks.later(name, ids, W, -len(W), len(W), IndexError, f"holds id {{}}, but {_OWNER.format(len(W))}")
    rows = checks.index_copy(ids)
    least, greatest = checks.extremes(ids) if ids.size else (0, -1)
    if least < 0 or greatest >= len(W):
        checks.ids(name, ids, len(W), _OWNER)
        rows[rows < 0] += len(W)
    return on_device_of(W, rows)


class TableLayer(Layer):
    """A layer over the rows of W, which is (V, D). Negative ids count from the end."""

    W = list_entry("params", 0)

    def __init__(self, W: Array) -> None:
        super().__init__(W)

    def _check_weights(self) -> list[Array]:
        return [as_weight("W", self.params[0], ("V", "D"))]


class LookupLayer(TableLayer):
    def _look_up(self, name: str, ids: Array) -> Array:
        (W,) = self._weights()
        backend, rows = backend_for(W), table_rows(name, ids, W)
        self._saved = backend, name, ids, rows, W
        return backend.embedding_forward(W, rows).reshape(*ids.shape, W.shape[1])

    def backward(self, dout: ArrayLike) -> None:
        backend, name, ids, rows, W = self._recall()
        dout = checks.floats("dout", dout, (*ids.shape, W.shape[1]), W)
        # The gradient goes to the ids as forward saw them, but a corrupted batch is still reported.
        checks.ids(f"{name}, changed since forward,", ids, len(W), _OWNER)
        backend.embedding_backward(rows, as_rows(dout), *self._checked_grads([W]))


class Embedding(LookupLayer):
    """Looks up rows of W (V, D): one id, or ids of any shape, gain an axis of D. Negative ids count from the end."""

    idx: Array | None = None  # the last ids

    def forward(self, idx: ArrayLike) -> Array:
        self.idx = checks.integers("idx", idx)
        return self._look_up("idx", self.idx)


class TimeEmbedding(LookupLayer):
    """Looks up rows of W, which is (V, D): ids (N, T) become (N, T, D). Negative ids count from the end."""

    def forward(self, xs: ArrayLike) -> Array:
        return self._look_up("xs", checks.integers("xs", xs, ("N", "T")))


class EmbeddingMean(TableLayer):
    """The mean of C rows of W for each example: ids (N, C) become (N, D)."""

    def forward(self, contexts: ArrayLike) -> Array:
        (W,) = self._weights()
        contexts = checks.integers("contexts", contexts, ("N", "C"))
        N, C = contexts.shape
        bags = table_rows("contexts", contexts, W).reshape(N, C)
        shares = array_module(W).full((N, C), 1 / max(C, 1), W.dtype)
        self._saved = backend_for(W), bags, shares, W
        return backend_for(W).bag_sums(W, bags, shares)

    def backward(self, dout: ArrayLike) -> None:
        backend, bags, shares, W = self._recall()
        dout = checks.floats("dout", dout, (len(bags), W.shape[1]), W)
        backend.bag_scatter(bags, shares, dout, *self._checked_grads([W]))


class EmbeddingDot(TableLayer):
    """Each row of h (N, D) times the row of W (V, D) that its id picks: the result is (N,)."""

    def forward(self, h: ArrayLike, idx: ArrayLike) -> Array:
        (W,) = self._weights()
        h = checks.floats("h", h, ("N", W.shape[1]), W)
        bags = table_rows("idx", checks.integers("idx", idx, h.shape[:1]), W)[:, None]
        self._saved = backend_for(W), bags, h, W
        return backend_for(W).bag_dots(W, bags, h).reshape(len(h))

    def backward(self, dout: ArrayLike) -> Array:
        backend, bags, h, W = self._recall()
        dout = checks.floats("dout", dout, like=W)
        if dout.shape != bags.shape:
            checks.shape("dout", dout, h.shape[:1])
        dout = dout.reshape(bags.shape)
        backend.bag_scatter(bags, dout, h, *self._checked_grads([W]))
        return backend.bag_sums(W, bags, dout)
