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
        """Return the gradient of the logits, in their shape. `dout` is the gradient of the loss."""
        return self.saved_for_backward() * checks.number("dout", dout)


class SigmoidWithLoss(SigmoidLossLayer):
    """A sigmoid followed by the binary cross-entropy loss.

    ::

        y = sigmoid(x)
        loss = -mean(t * log(y) + (1 - t) * log(1 - y))

    The loss is computed directly from the logits, so it stays accurate when they are large.

    Attributes
    ----------
    y : array or None
        The probabilities of the last `forward`.
    t : array or None
        Its labels, in the shape of the logits.
    loss : float or None
        Its loss.

    Examples
    --------
    >>> float(fastseq.SigmoidWithLoss().forward([0.0, 0.0], [1, 0]).round(3))
    0.693
    """

    def forward(self, x: ArrayLike, t: ArrayLike) -> np.float64:
        """Return the mean loss over the batch.

        Parameters
        ----------
        x : array of shape (N,) or (N, 1)
            The logits.
        t : array of shape (N,), (N, 1) or (N, 2)
            The labels, from 0 to 1. Labels of shape (N, 2) are one-hot, and their second column is used.

        Returns
        -------
        float
        """
        x, t = checks.floats("x", x), checks.reals("t", t)
        if x.shape[1:] != (1,):
            checks.shape("x", x, ("N",))
        if t.shape in ((len(x), 1), (len(x), 2)):
            t = t[:, -1]
        checks.shape("t", t, x.shape[:1])
        return self._loss(x, "t", t.reshape(x.shape))


class TimeSigmoidWithLoss(SigmoidLossLayer):
    """A sigmoid followed by the binary cross-entropy loss, averaged over all examples and time steps.

    ::

        y = sigmoid(xs)
        loss = -mean(ts * log(y) + (1 - ts) * log(1 - y))

    Attributes
    ----------
    y : array of shape (N, T) or None
        The probabilities of the last `forward`.
    t : array of shape (N, T) or None
        Its labels.
    loss : float or None
        Its loss.
    """

    def forward(self, xs: ArrayLike, ts: ArrayLike) -> np.float64:
        """Return the mean loss of the logits `xs` (N, T), given the labels `ts` (N, T), which are from 0 to 1."""
        xs = checks.floats("xs", xs, ("N", "T"))
        return self._loss(xs, "ts", checks.reals("ts", ts, xs.shape))
