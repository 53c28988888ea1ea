import numpy as np

from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module, on_device_of
from fastseq.layers.embedding import TableLayer


class TokenTable(TableLayer):
    """One matrix W (V, D) as a model's embedding and its output layer, with one gradient for all its uses.

    It works on rows, and on checked int64 ids from the host.
    """

    def _bags(self, ids: Array, scale: float) -> tuple[Array, Array]:
        (W,) = self._weights()
        return on_device_of(W, ids[:, None]), array_module(W).full((len(ids), 1), scale, W.dtype)

    def embed(self, ids: Array, scale: float) -> Array:
        (W,) = self._weights()
        return backend_for(W).bag_sums(W, *self._bags(ids, scale))

    def embed_backward(self, ids: Array, scale: float, dx: Array, accumulate: bool) -> None:
        (dW,) = self._checked_grads(self._weights())
        backend_for(dx).bag_scatter(*self._bags(ids, scale), dx, dW, accumulate)

    def scores(self, x: Array) -> Array:
        return backend_for(x).affine_forward(x, self._weights()[0].T, None)

    def loss(self, x: Array, labels: Array, smoothing: float) -> np.float64:
        (W,), backend, self._saved = self._weights(), backend_for(x), None
        no_bias = array_module(W).zeros(len(W), W.dtype)
        loss, saved = backend.affine_loss_forward(x, W.T, no_bias, on_device_of(W, labels), smoothing)
        self._saved = backend, saved, W
        return np.float64(loss)

    def loss_backward(self, dloss: float) -> Array:
        """Overwrites the gradient, so it comes first."""
        backend, saved, W = self._recall()
        (dW,) = self._checked_grads([W])
        return backend.affine_loss_backward(saved, dloss, dW.T, backend.empty((len(W),), W))
