"""The loss for regression."""

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.backends.devices import on_device_of, on_gpu
from fastseq.layers.base import Layer
from fastseq.layers.helpers import as_loss, copied
from fastseq.layers.loss_terms import note_terms


class MeanSquaredError(Layer):
    """The mean squared error, for regression.

    ::

        loss = mean((y - t) ** 2 over every element)

    Examples
    --------
    >>> print(fastseq.MeanSquaredError().forward([1.0, 2.0], [1.0, 4.0]))
    2.0
    """

    takes_values = True  # an encoder gives it numbers, and not class ids

    def forward(self, y: ArrayLike, t: ArrayLike) -> np.float64:
        """Return the loss.

        Parameters
        ----------
        y : array of any shape
            The predictions.
        t : array of the same shape
            The targets. They are never broadcast, but if the last axis of `y` has length 1, they may leave it out.

        Returns
        -------
        float
        """
        y = checks.floats("y", y)
        t = checks.reals("t", t)
        if (*t.shape, 1) == y.shape:
            t = t.reshape(y.shape)
        t = checks.floats("t", t if on_gpu(t) else on_device_of(y, t), y.shape, y)  # never broadcast silently
        backend = backend_for(y)
        errors = copied(y)
        backend.add_scaled(errors, t, -1.0)
        self.save_for_backward(errors)
        note_terms(y.size)
        return as_loss(backend.norms([errors])[0] ** 2 / max(y.size, 1))

    def backward(self, dout: float = 1) -> Array:
        """Return the gradient of `y`. `dout` is the gradient of the loss, a single number."""
        dy = copied(self.saved_for_backward())
        backend_for(dy).scale(dy, 2 * checks.number("dout", dout) / max(dy.size, 1))
        return dy
