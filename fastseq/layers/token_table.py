import numpy as np

from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module, on_device_of
from fastseq.layers.base import Layer, as_loss, as_weight, list_entry


class TokenTable(Layer):
    """One matrix W (V, D) as a model's embedding and its output layer, with one gradient for all its uses.

    The output layer may have a bias b (V,). It works on rows, and on checked int64 ids from the host.
    """

    W = list_entry("params", 0)

    def __init__(self, W: Array, b: Array | None = None) -> None:
        super().__init__(*([W] if b is None else [W, b]))

    def _check_weights(self) -> list[Array]:
        W = as_weight("W", self.params[0], ("V", "D"))
        return [W, *(as_weight("b", b, (len(W),), W) for b in self.params[1:])]

    def _bags(self, ids: Array, scale: float) -> tuple[Array, Array]:
        W = self._weights()[0]
        return on_device_of(W, ids[:, None]), array_module(W).full((len(ids), 1), scale, W.dtype)

    def embed(self, ids: Array, scale: float) -> Array:
        W = self._weights()[0]
        return backend_for(W).bag_sums(W, *self._bags(ids, scale))

    def embed_backward(self, ids: Array, scale: float, dx: Array, accumulate: bool) -> None:
        dW = self._checked_grads(self._weights())[0]
        backend_for(dx).bag_scatter(*self._bags(ids, scale), dx, dW, accumulate)

    def scores(self, x: Array) -> Array:
        W, *bias = self._weights()
        return backend_for(x).affine_forward(x, W.T, bias[0] if bias else None)

    def loss(self, x: Array, labels: Array, smoothing: float) -> np.float64:
        W, *bias = weights = self._weights()
        backend, self._saved = backend_for(x), None
        b = bias[0] if bias else array_module(W).zeros(len(W), W.dtype)
        loss, saved = backend.affine_loss_forward(x, W.T, b, on_device_of(W, labels), smoothing)
        self._saved = backend, saved, weights
        return as_loss(loss)

    def loss_backward(self, dloss: float) -> Array:
        """Overwrites the gradients, so it comes first."""
        backend, saved, weights = self._recall()
        dW, *db = self._checked_grads(weights)
        return backend.affine_loss_backward(saved, dloss, dW.T, db[0] if db else backend.empty((len(dW),), dW))
