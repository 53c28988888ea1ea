import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.layers.sigmoid_losses import SigmoidLossLayer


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
