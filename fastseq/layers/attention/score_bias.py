"""Biases that attention adds to its scores, as a function of the distance from a query to a key."""

import math

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.backends.devices import on_device_of, to_cpu
from fastseq.layers.base import Layer
from fastseq.layers.helpers import list_entry


class BucketBias(Layer):
    """A learned relative position bias for attention, as in T5.

    Pass it as the `score_bias` of a `MultiHeadAttention`. Distances are grouped into buckets, and each head learns one
    bias for each bucket. ::

        bias[head, distance] = W[bucket(distance), head]

    In each direction, half of the buckets hold the nearest distances, one each. The other half cover ranges that grow
    geometrically.

    Parameters
    ----------
    W : array of shape (buckets, heads)
        The biases. There must be at least two buckets for each direction.
    max_distance : int, default 128
        All distances from about this size upwards share the last bucket.
    two_way : bool, default True
        If true, later keys use the second half of `W`. If false, they count as distance 0, which suits causal
        attention.

    See Also
    --------
    ALiBi : A fixed bias that is linear in the distance.
    """

    W = list_entry("params", 0)

    def __init__(self, W: Array, max_distance: int = 128, two_way: bool = True) -> None:
        checks.weight("W", W, ("buckets", "heads"))
        super().__init__(W=W)
        self.two_way = checks.flag("two_way", two_way)
        if self._side() < 2:
            raise ValueError(f"W has {len(W)} buckets, but needs 2 at least for each direction")
        self.max_distance = checks.whole_number("max_distance", max_distance, self._side() // 2 + 1)

    def _side(self) -> int:
        return len(self._own_params[0]) // (2 if self.two_way else 1)

    def _buckets(self, distances: Array) -> Array:
        side = self._side()
        exact = side // 2
        sizes = np.abs(distances) if self.two_way else np.maximum(-distances, 0)
        shares = np.log(np.maximum(sizes, exact) / exact) / math.log(self.max_distance / exact)
        wide = exact + (shares * (side - exact) + 1e-9).astype(np.int64)  # a boundary belongs to the upper bucket
        buckets = np.where(sizes < exact, sizes, np.minimum(wide, side - 1))
        return buckets + side * (self.two_way & (distances > 0))

    def forward(self, distances: ArrayLike) -> Array:
        """Return the biases (heads, K) of the integer `distances` (K,), each a key's position minus its query's."""
        (W,) = self._weights()
        distances = to_cpu(checks.integers("distances", distances, ("K",))).astype(np.int64)
        buckets = on_device_of(W, self._buckets(distances))
        self.save_for_backward(buckets)
        return backend_for(W).embedding_forward(W, buckets).T.copy()

    def backward(self, dout: ArrayLike) -> None:
        """Fill `grads` given `dout` (heads, K), and return None."""
        buckets = self.saved_for_backward()
        (W,) = self._weights()
        dout = checks.floats("dout", dout, (W.shape[1], len(buckets)), W)
        (dW,) = self._gradients(1)
        if dW is not None:
            backend_for(W).embedding_backward(buckets, dout.T.copy(), dW)


class ALiBi(Layer):
    """A fixed attention bias that falls linearly with distance (ALiBi; Press et al., 2022).

    Pass it as the `score_bias` of a `MultiHeadAttention`. It has no weights, so the layers of a model may share it. ::

        bias[head, distance] = -slopes[head] * abs(distance)

    Parameters
    ----------
    n_heads : int
        The number of query heads.

    Attributes
    ----------
    slopes : tuple of float
        The slope of each head. If `n_heads` is a power of two, they are ``2 ** (-8 * h / n_heads)`` for h from 1 to
        `n_heads`. Otherwise the slopes of the next lower power of two come first, followed by values in between.

    Examples
    --------
    >>> fastseq.ALiBi(4).slopes
    (0.25, 0.0625, 0.015625, 0.00390625)
    """

    replayable = True
    tokenwise = True

    def __init__(self, n_heads: int) -> None:
        count = 1 << checks.whole_number("n_heads", n_heads, 1).bit_length() - 1  # a power of two
        between = np.arange(n_heads - count) + 0.5  # further heads take every other slope of twice as many
        self.slopes = tuple((2.0 ** (-8 * np.r_[np.arange(1, count + 1), between] / count)).tolist())

    def forward(self, distances: ArrayLike) -> Array:
        """Return the biases (heads, K) of the integer `distances` (K,), each a key's position minus its query's."""
        distances = to_cpu(checks.integers("distances", distances, ("K",)))
        return -np.outer(self.slopes, np.abs(distances))

    def backward(self, dout: ArrayLike) -> None:
        """Do nothing, because the layer has no weights."""
