"""Runs an attention layer's `qkv` when the queries come from different tokens than the keys and values."""

import weakref
from typing import Any, NamedTuple

from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module
from fastseq.layers.base import Layer
from fastseq.layers.declarations import fuses
from fastseq.layers.helpers import bias_of, checked_result


class Pair(NamedTuple):
    """One array for the queries, and one for the keys and values."""

    queries: Array
    keys: Array


def _columns(x: Array | None, chosen: slice) -> Any:
    return None if x is None else x[chosen] if x.ndim == 1 else x[:, chosen]


class SplitProjection:
    """Projects two sets of tokens with one layer.

    A built-in linear layer multiplies each set by only the columns that it needs. Any other layer gets both sets.
    """

    def __init__(self, attention: Layer, layer: Any, query_width: int, width: int) -> None:
        self._layer = layer
        self._is_fused = fuses(layer, "columns")
        self._width = width
        self._attention = weakref.proxy(attention)  # which saves this object, and must not be kept alive by it
        self.query_columns = slice(0, query_width)
        self.key_columns = slice(query_width, width)

    def _called(self, x: Array) -> Array:
        out = self._attention.call(self._layer, x)
        return checked_result(self._layer, "forward", out, (len(x), self._width), x)

    def only(self, x: Array, columns: slice) -> Array:
        """Return some columns of the projection, without saving anything for backward."""
        if not self._is_fused:
            return self._called(x)[:, columns]
        weights = self._layer._weights()
        self._layer.save_for_backward(None)
        return backend_for(x).affine_forward(x, weights[0][:, columns], _columns(bias_of(weights), columns))

    def forward(self, rows: Pair) -> Pair:
        if self._is_fused:
            self._rows = rows
            self._weights = self._layer._weights()
            return Pair(self.only(rows.queries, self.query_columns), self.only(rows.keys, self.key_columns))
        out = self._called(array_module(rows.keys).concatenate(list(rows)))
        count = len(rows.queries)
        return Pair(out[:count, self.query_columns], out[count:, self.key_columns])

    def backward(self, gradients: Pair) -> Pair:
        if self._is_fused:
            return Pair(
                self._backward_of(self._rows.queries, gradients.queries, self.query_columns),
                self._backward_of(self._rows.keys, gradients.keys, self.key_columns),
            )
        count = len(gradients.queries)
        dout = array_module(gradients.keys).zeros((count + len(gradients.keys), self._width), gradients.keys.dtype)
        dout[:count, self.query_columns] = gradients.queries
        dout[count:, self.key_columns] = gradients.keys
        dx = checked_result(self._layer, "backward", self._layer.backward(dout), (len(dout), "D"), dout)
        return Pair(dx[:count], dx[count:])

    def _backward_of(self, x: Array, dout: Array, columns: slice) -> Array:
        dW, db = self._layer._gradients(2)
        W = self._weights[0][:, columns]
        return backend_for(x).affine_backward(x, W, dout, _columns(dW, columns), _columns(db, columns))
