from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.layers.base import Layer, as_rows, as_weight


def check_ids(name: str, ids: Array, rows: int) -> None:
    if (bad := checks.outlier(ids, -rows, rows)) is not None:
        raise IndexError(f"{name} holds id {bad}, but the embedding has {rows} rows")


class TimeEmbedding(Layer):
    """Looks up rows of W, which is (V, D): ids (N, T) become (N, T, D). Negative ids count from the end."""

    def __init__(self, W: Array) -> None:
        super().__init__(W)

    @property
    def W(self) -> Array:
        """The book's other name for `params[0]`."""
        return self.params[0]

    @W.setter
    def W(self, table: Array) -> None:
        self.params[0] = table

    def _weights(self) -> list[Array]:
        return [as_weight("W", self.params[0], ("V", "D"))]

    def forward(self, xs: ArrayLike) -> Array:
        (W,) = self._weights()
        xs = checks.integers("xs", xs, ("N", "T"))
        check_ids("xs", xs, len(W))
        ids = checks.index_copy("xs", xs, W)
        ids[ids < 0] += len(W)
        backend = backend_for(W)
        self._saved = backend, xs, ids, W
        return backend.embedding_forward(W, ids).reshape(*xs.shape, W.shape[1])

    def backward(self, dout: ArrayLike) -> None:
        backend, xs, ids, W = self._recall()
        dout = checks.floats("dout", dout, (*xs.shape, W.shape[1]), W)
        # The gradient goes to the ids as forward saw them, but a corrupted batch is still reported.
        check_ids("xs, changed since forward,", xs, len(W))
        backend.embedding_backward(ids, as_rows(dout), *self._checked_grads([W.shape], W))

    def __repr__(self) -> str:
        return "{}({} x {})".format(type(self).__name__, *self.params[0].shape)
