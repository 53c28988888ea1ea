import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module, on_device_of
from fastseq.layers.activation import sigmoid
from fastseq.layers.base import Layer
from fastseq.layers.helpers import as_loss
from fastseq.layers.loss_terms import note_terms


class SigmoidLossLayer(Layer):
    """The mean cross-entropy of sigmoid(logit) against a label from 0 to 1."""

    y: Array | None = None  # the last probabilities
    t: Array | None = None  # the last labels
    loss: np.float64 | None = None

    def _loss(self, logits: Array, name: str, labels: Array) -> np.float64:
        xp = array_module(logits)
        valid = (labels >= 0) & (labels <= 1)
        if not isinstance(valid, np.ndarray):
            checks.later(name, valid, logits, 1, 2, ValueError, "holds a label that is not from 0 to 1")
        elif not valid.all():
            raise ValueError(f"{name} holds label {labels[~valid][0]:g}, but labels must be from 0 to 1")
        labels = on_device_of(logits, labels).astype(logits.dtype.type)
        # A term of weight 0 is left out, since its logit may be infinite.
        if_true, if_false = xp.where(labels > 0, -logits, 0), xp.where(labels < 1, logits, 0)
        losses = labels * xp.logaddexp(0, if_true) + (1 - labels) * xp.logaddexp(0, if_false)
        count = max(logits.size, 1)
        self.y = sigmoid(logits)
        self.t = labels
        note_terms(logits.size)
        self.save_for_backward((self.y - labels) / count)
        self.loss = as_loss(losses.sum(dtype=xp.float64) / count)
        return self.loss

    def backward(self, dout: float = 1) -> Array:
        return self.saved_for_backward() * checks.number("dout", dout)


class SigmoidWithLoss(SigmoidLossLayer):
    """Logits are (N,) or (N, 1). So are the labels, or they are one-hot, (N, 2)."""

    def forward(self, x: ArrayLike, t: ArrayLike) -> np.float64:
        x, t = checks.floats("x", x), checks.reals("t", t)
        if x.shape[1:] != (1,):
            checks.shape("x", x, ("N",))
        if t.shape in ((len(x), 1), (len(x), 2)):
            t = t[:, -1]
        checks.shape("t", t, x.shape[:1])
        return self._loss(x, "t", t.reshape(x.shape))


class TimeSigmoidWithLoss(SigmoidLossLayer):
    """Logits and labels are (N, T)."""

    def forward(self, xs: ArrayLike, ts: ArrayLike) -> np.float64:
        xs = checks.floats("xs", xs, ("N", "T"))
        return self._loss(xs, "ts", checks.reals("ts", ts, xs.shape))
