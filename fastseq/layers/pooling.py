"""Pooling, which reduces the hidden states of a sequence's tokens to one vector."""

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.backends.devices import on_device_of
from fastseq.layers.base import Layer
from fastseq.layers.helpers import Like
from fastseq.layers.sequences import Sequences, only_one_layout, steps_or_rows


class MeanPooling(Layer):
    """The mean of the hidden states of each sequence.

    Padding has no effect on the result. A sequence with no real tokens gives zeros.

    ::

        y[n] = mean(xs[n, t] over the real steps t)

    Examples
    --------
    >>> xs = np.array([[[1.0], [3.0], [99.0]]])
    >>> fastseq.MeanPooling().forward(xs, lengths=[2])
    array([[2.]])
    """

    def forward(
        self,
        xs: ArrayLike,
        mask: ArrayLike | None = None,
        lengths: ArrayLike | None = None,
        *,
        seq: Sequences | None = None,
    ) -> Array:
        """Average each sequence over its real steps.

        Give at most one of `mask`, `lengths` and `seq`. With none of them, every step is real.

        Parameters
        ----------
        xs : array of shape (N, T, D), or (R, D) with `seq`
        mask : array of shape (N, T), optional
            True or 1 at the real steps.
        lengths : int array of shape (N,), optional
            The number of real steps at the start of each sequence.
        seq : Sequences, optional
            Says where each sequence lies, if the input is packed tokens.

        Returns
        -------
        array of shape (N, D)
        """
        only_one_layout(seq, mask=mask, lengths=lengths)
        rows = steps_or_rows("xs", xs, seq, "D", None)
        batch = None  # stays None if the caller gave packed tokens
        if seq is None:
            seq = batch = _real_steps(rows, mask, lengths)
            rows = seq.pack(rows)
        owners = np.arange(len(seq.lengths)).repeat(seq.lengths)[:, None]  # (R, 1): each token's sequence
        shares = on_device_of(rows, (1 / seq.lengths[owners]).astype(rows.dtype))
        owners = on_device_of(rows, owners)
        backend = backend_for(rows)
        means = backend.empty((len(seq.lengths), rows.shape[1]), rows)
        backend.bag_scatter(owners, shares, rows, means)
        self.save_for_backward((owners, shares, batch, Like.of(means)))
        return means

    def backward(self, dout: ArrayLike) -> Array:
        """Return the gradient of `xs`, given `dout` (N, D). It is zero at the padding."""
        owners, shares, batch, means = self.saved_for_backward()
        dout = means.checked("dout", dout)
        drows = backend_for(dout).bag_sums(dout, owners, shares)
        return drows if batch is None else batch.unpack(drows)


def _real_steps(xs: Array, mask: ArrayLike | None, lengths: ArrayLike | None) -> Sequences:
    if mask is None:
        return Sequences.of(xs, lengths)
    if lengths is not None:
        raise ValueError("lengths cannot be given with mask, which already says what is real")
    checks.shape("mask", checks.array("mask", mask), xs.shape[:2])
    return Sequences.masked(mask)
