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
    """Return a checked, flat copy of the ids on the device of `W`, with negative ids wrapped around."""
    if not isinstance(ids, np.ndarray):
        complaint = f"holds id {{}}, but the embedding has {len(W)} rows"
        return checks.later(name, ids, W, -len(W), len(W), IndexError, complaint)
    rows = checks.index_copy(ids)
    if np.maximum.reduce(rows.view(np.uint64), initial=0) >= len(W):  # seen unsigned, a negative id is too large
        check_ids(name, ids, W)
        rows[rows < 0] += len(W)
    return on_device_of(W, rows)


class EmbeddingLayer(Layer):
    """The base class of layers with an embedding matrix `W` (V, D). Negative ids count from the end."""

    W = list_entry("params", 0)

    def __init__(self, W: Array) -> None:
        checks.weight("W", W, ("V", "D"))
        super().__init__(W=W)


class Bags(NamedTuple):
    """N bags of K rows of the embedding matrix, with a weight for each row."""

    backend: Backend
    W: Array
    ids: Array  # (N, K)
    weights: Array | None = None  # (N, K)
    h: Array | None = None  # (N, D), which each bag's rows were multiplied with

    def scatter(self, layer: Layer, weights: Array, x: Array) -> None:
        """Write the layer's gradient. Each row of `W` gets the weighted sum of `x` over the bags that contain it."""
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
        """Fill `grads`, given `dout` of the output's shape, and return None, since ids have no gradient.

        The gradient is a whole (V, D) matrix, unless `use_sparse_updates` is on. If an id occurs more than once, its
        gradients are summed.
        """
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
    """A layer that looks up the vector of each id.

    ::

        y = W[idx]

    Parameters
    ----------
    W : array of shape (V, D)
        The embedding matrix, with a vector for each id.

    Attributes
    ----------
    idx : int array or None
        The ids of the last `forward`.

    See Also
    --------
    TimeEmbedding : The same for a batch of sequences.

    Examples
    --------
    >>> W = np.arange(6, dtype=np.float32).reshape(3, 2)
    >>> fastseq.Embedding(W).forward([2, 0])
    array([[4., 5.],
           [0., 1.]], dtype=float32)
    """

    uses_cache = True
    idx: Array | None = None  # the last ids

    def forward(self, idx: ArrayLike, *, seq: Sequences | None = None) -> Array:
        """Look up the vectors of the ids.

        Parameters
        ----------
        idx : int, or int array of any shape
            The ids, of any integer type. Negative ids count from the end, as in NumPy.
        seq : Sequences, optional
            Has no effect.

        Returns
        -------
        array of shape (..., D)

        Raises
        ------
        IndexError
            If an id is out of range.
        """
        self.idx = checks.integers("idx", idx)
        return self._look_up("idx", self.idx)


class TimeEmbedding(LookupLayer):
    """A layer that looks up the vector of each id in a batch of sequences.

    It maps ids (N, T) to vectors (N, T, D), and is usually the first layer of a model.

    ::

        y[n, t] = W[xs[n, t]]

    Parameters
    ----------
    W : array of shape (V, D)
        The embedding matrix, with a vector for each id.

    See Also
    --------
    Embedding : The same for ids of any shape.
    TokenTable : An embedding that can share its matrix with the output layer.
    use_sparse_updates : Update only the vectors that a batch has used.

    Examples
    --------
    >>> W = np.arange(8, dtype=np.float32).reshape(4, 2)  # 4 words, with vectors of width 2
    >>> embed = fastseq.TimeEmbedding(W)
    >>> embed.forward([[3, 0, 3]])
    array([[[6., 7.],
            [0., 1.],
            [6., 7.]]], dtype=float32)

    The gradients of a repeated word are summed:

    >>> embed.backward(np.ones((1, 3, 2)))
    >>> embed.grads[0]
    array([[1., 1.],
           [0., 0.],
           [0., 0.],
           [2., 2.]], dtype=float32)
    """

    uses_cache = True

    def forward(self, xs: ArrayLike, *, seq: Sequences | None = None) -> Array:
        """Look up the vector of the id at each time step.

        Parameters
        ----------
        xs : int array of shape (N, T), or (R,) with `seq`
            The ids, of any integer type. Negative ids count from the end, as in NumPy.
        seq : Sequences, optional
            Says where each sequence lies, if the input is packed tokens.

        Returns
        -------
        array of shape (N, T, D), or (R, D) with `seq`

        Raises
        ------
        IndexError
            If an id is out of range.
        """
        return self._look_up("xs", checks.integers("xs", xs, ("N", "T") if seq is None else (checked_seq(seq).rows,)))


class EmbeddingMean(EmbeddingLayer):
    """The mean of the vectors of several ids, as in the input layer of `CBOW`.

    ::

        y[n] = mean(W[contexts[n, c]] over c)

    Parameters
    ----------
    W : array of shape (V, D)
        The embedding matrix, with a vector for each id.
    """

    def forward(self, contexts: ArrayLike) -> Array:
        """Return the mean vector (N, D) of each example's ids, `contexts` (N, C). Negative ids count from the end."""
        (W,) = self._weights()
        contexts = checks.integers("contexts", contexts, ("N", "C"))
        ids = checked_ids("contexts", contexts, W).reshape(contexts.shape)
        shares = array_module(W).full(ids.shape, 1 / max(contexts.shape[1], 1), W.dtype)
        self.save_for_backward(Bags(backend_for(W), W, ids, shares))
        return backend_for(W).bag_sums(W, ids, shares)

    def backward(self, dout: ArrayLike) -> None:
        """Fill `grads`, given `dout` (N, D), and return None, since ids have no gradient."""
        bags = self.saved_for_backward()
        bags.scatter(self, bags.weights, checks.floats("dout", dout, (len(bags.ids), bags.W.shape[1]), bags.W))


class EmbeddingDot(EmbeddingLayer):
    """The dot product of each hidden state with the vector of one id.

    It computes the logit of one word for each example, as negative sampling needs.

    ::

        y[n] = dot(h[n], W[idx[n]])

    Parameters
    ----------
    W : array of shape (V, D)
        The embedding matrix, with a vector for each id.
    """

    def forward(self, h: ArrayLike, idx: ArrayLike) -> Array:
        """Return the dot products (N,), given `h` (N, D) and the ids `idx` (N,). Negative ids count from the end."""
        (W,) = self._weights()
        h = checks.floats("h", h, ("N", W.shape[1]), W)
        ids = checked_ids("idx", checks.integers("idx", idx, h.shape[:1]), W)[:, None]
        self.save_for_backward(Bags(backend_for(W), W, ids, h=h))
        return backend_for(W).bag_dots(W, ids, h).reshape(len(h))

    def backward(self, dout: ArrayLike) -> Array:
        """Fill `grads`, and return the gradient of `h` (N, D), given `dout` (N,) or (N, 1)."""
        bags = self.saved_for_backward()
        dout = checks.floats("dout", dout, like=bags.W)
        if dout.shape != bags.ids.shape:
            checks.shape("dout", dout, bags.h.shape[:1])
        dout = dout.reshape(bags.ids.shape)
        bags.scatter(self, dout, bags.h)
        return bags.backend.bag_sums(bags.W, bags.ids, dout)
