import math

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.backends.devices import on_device_of, to_cpu
from fastseq.layers.base import Layer, as_weight, list_entry


class BucketBias(Layer):
    """A learned `score_bias`, as in T5: W (buckets, heads) has a row for each range of distances.

    Half of a side's buckets hold one distance each. The rest widen by a common ratio, and the last has all from about
    `max_distance` on. If it is `two_way`, later keys have the second half of W; if not, they count as distance 0.
    """

    W = list_entry("params", 0)

    def __init__(self, W: Array, max_distance: int = 128, two_way: bool = True) -> None:
        checks.weight("W", W)
        super().__init__(W=W)
        self.two_way = checks.flag("two_way", two_way)
        if self._side() < 2:
            raise ValueError(f"W has {len(W)} buckets, but needs 2 at least for each direction")
        self.max_distance = checks.whole_number("max_distance", max_distance, self._side() // 2 + 1)

    def _check_weights(self) -> list[Array]:
        return [as_weight("W", self._own_params[0], ("buckets", "heads"))]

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
        self._keep(buckets)
        return backend_for(W).embedding_forward(W, buckets).T.copy()

    def backward(self, dout: ArrayLike) -> None:
        buckets = self._recall()
        (W,) = self._weights()
        dout = checks.floats("dout", dout, (W.shape[1], len(buckets)), W)
        (dW,) = self._gradients([W])
        if dW is not None:
            backend_for(W).embedding_backward(buckets, dout.T.copy(), dW)
