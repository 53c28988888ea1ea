"""What `Bert` puts on its encoder. Each head works on rows (R, D)."""

import numpy as np

from fastseq.backends import backend_for
from fastseq.backends.contract import Activation, Array
from fastseq.backends.devices import array_module, on_device_of
from fastseq.layers.affine import Affine
from fastseq.layers.base import as_loss
from fastseq.layers.fresh import Fresh
from fastseq.layers.token_table import TokenTable
from fastseq.models import parts
from fastseq.models.inputs import RowDropout


class MaskedHead:
    """norm(activation(x W + b)), scored by the embedding's own matrix and a bias."""

    def __init__(self, fresh: Fresh, table: TokenTable, activation: Activation) -> None:
        self.table, self.activation, self.classes = table, activation, len(table.W)
        self.dense, self.norm = Affine(*fresh.affine(fresh.d_model, fresh.d_model)), fresh.norm()
        self.params, self.grads = parts.joined(self.dense, self.norm)

    def _transformed(self, x: Array) -> Array:
        W, b = self.dense._weights()
        y, slopes = backend_for(x).activated_affine(x, W, b, self.activation)
        self._saved = x, W, slopes
        return self.norm._forward(y)[0]

    def scores(self, x: Array) -> Array:
        return self.table.scores(self._transformed(x))

    def loss(self, x: Array, labels: Array, training: bool) -> np.float64:
        return self.table.loss(self._transformed(x), labels, 0.0)

    def backward(self, dloss: float) -> Array:
        (x, W, slopes), (dy, _) = self._saved, self.norm._backward(self.table.loss_backward(dloss))
        return backend_for(x).affine_backward(x, W, dy * slopes, *self.dense.grads)


class ClassHead:
    """dropout(x) W + b. With a pooler, x first becomes tanh(x Wp + bp)."""

    def __init__(self, fresh: Fresh, classes: int, pooled: bool, dropout: RowDropout) -> None:
        self.pooler = Affine(*fresh.affine(fresh.d_model, fresh.d_model)) if pooled else None
        self.output, self.dropout, self.classes = Affine(*fresh.affine(fresh.d_model, classes)), dropout, classes
        self.params, self.grads = parts.joined(*([] if self.pooler is None else [self.pooler]), self.output)

    def scores(self, x: Array, training: bool = False) -> Array:
        if self.pooler is not None:
            x = self._pooled = array_module(x).tanh(self.pooler.forward(x))
        return self.output.forward(self.dropout.forward(x, training))

    def loss(self, x: Array, labels: Array, training: bool) -> np.float64:
        self._backend = backend_for(x)
        loss, self._saved = self._backend.loss_forward(self.scores(x, training), on_device_of(x, labels), 0.0)
        return as_loss(loss)

    def backward(self, dloss: float) -> Array:
        dx = self.dropout.backward(self.output.backward(self._backend.loss_backward(self._saved, dloss)))
        return dx if self.pooler is None else self.pooler.backward(dx * (1 - self._pooled**2))
