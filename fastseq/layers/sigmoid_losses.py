"""The losses that put a sigmoid on each logit: for several labels at once, and for preferences."""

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


class BinaryCrossEntropy(SigmoidLossLayer):
    """The binary cross-entropy of logits of any shape, for multi-label classification.

    ::

        y = sigmoid(x)
        loss = -mean(t * log(y) + (1 - t) * log(1 - y) over every element)

    Examples
    --------
    >>> print(fastseq.BinaryCrossEntropy().forward([[0.0, 0.0, 0.0]], [[1, 0, 1]]).round(3))
    0.693
    """

    takes_values = True  # an encoder gives it numbers, and not class ids

    def forward(self, x: ArrayLike, t: ArrayLike) -> np.float64:
        """Return the loss.

        Parameters
        ----------
        x : array of any shape
            The logits.
        t : array of the same shape
            The labels, from 0 to 1.

        Returns
        -------
        float
        """
        x = checks.floats("x", x)
        return self._loss(x, "t", checks.reals("t", t, x.shape))


class DPOLoss(Layer):
    """The loss of direct preference optimisation (Rafailov et al., 2023).

    Its inputs are *log-ratios*: an answer's log-probability under the model, minus that under a fixed reference model.

    ::

        loss = -mean(log(sigmoid(beta * (chosen - rejected))))

    Parameters
    ----------
    beta : float, default 0.1
        A larger value keeps the model closer to the reference.

    See Also
    --------
    LanguageModel.log_probabilities : Computes each answer's log-probability.

    Examples
    --------
    >>> print(fastseq.DPOLoss(beta=0.5).forward([1.0], [-1.0]).round(3))
    0.313
    """

    def __init__(self, beta: float = 0.1) -> None:
        self.beta = checks.positive("beta", beta)
        self.cross_entropy = BinaryCrossEntropy()

    def forward(self, chosen: ArrayLike, rejected: ArrayLike) -> np.float64:
        """Return the mean loss of N pairs, given the log-ratios (N,) of their `chosen` and `rejected` answers."""
        chosen = checks.floats("chosen", chosen, ("N",))
        rejected = checks.floats("rejected", rejected, chosen.shape, chosen)
        loss = self.cross_entropy.forward(self.beta * (chosen - rejected), np.ones(chosen.shape))
        self.save_for_backward(self.beta)
        return loss

    def backward(self, dout: float = 1) -> tuple[Array, Array]:
        """Return the gradients of `chosen` and `rejected`. `dout` is the gradient of the loss, a single number."""
        beta = self.saved_for_backward()
        dchosen = beta * self.cross_entropy.backward(dout)
        return dchosen, -dchosen
