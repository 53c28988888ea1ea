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
    """A learned `score_bias`, as in T5: W (buckets, heads) has a row for each range of distances.

    Half of a side's buckets hold one distance each. The rest widen by a common ratio, and the last has all from about
    `max_distance` on. If it is `two_way`, later keys have the second half of W; if not, they count as distance 0.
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
        wide = exact + (shares * (side - exact) + 1e-9).astype(np.int64)  # an edge belongs to the bucket that it begins
        buckets = np.where(sizes < exact, sizes, np.minimum(wide, side - 1))
        return buckets + side * (self.two_way & (distances > 0))

    def forward(self, distances: ArrayLike) -> Array:
        """A key's position less its query's, (K,) -> (heads, K): W[bucket of each], transposed"""
        (W,) = self._weights()
        distances = to_cpu(checks.integers("distances", distances, ("K",))).astype(np.int64)
        buckets = on_device_of(W, self._buckets(distances))
        self.save_for_backward(buckets)
        return backend_for(W).embedding_forward(W, buckets).T.copy()

    def backward(self, dout: ArrayLike) -> None:
        buckets = self.saved_for_backward()
        (W,) = self._weights()
        dout = checks.floats("dout", dout, (W.shape[1], len(buckets)), W)
        (dW,) = self._gradients(1)
        if dW is not None:
            backend_for(W).embedding_backward(buckets, dout.T.copy(), dW)


class ALiBi(Layer):
    """A `score_bias` that falls linearly with distance, at a different slope in each head (Press et al., 2022)."""

    replayable = True

    def __init__(self, n_heads: int) -> None:
        count = 1 << checks.whole_number("n_heads", n_heads, 1).bit_length() - 1  # a power of two
        between = np.arange(n_heads - count) + 0.5  # further heads take every other slope of twice as many
        self.slopes = tuple((2.0 ** (-8 * np.r_[np.arange(1, count + 1), between] / count)).tolist())

    def forward(self, distances: ArrayLike) -> Array:
        """A key's position less its query's, (K,) -> (heads, K): -slope * |distance|"""
        distances = to_cpu(checks.integers("distances", distances, ("K",)))
        return -np.outer(self.slopes, np.abs(distances))

    def backward(self, dout: ArrayLike) -> None:
        """It has nothing to learn."""
