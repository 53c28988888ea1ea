"""The contrastive loss, which trains embeddings."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module, on_device_of, to_cpu
from fastseq.backends.reference.loss import log_softmax
from fastseq.layers.base import Layer
from fastseq.layers.helpers import as_loss
from fastseq.layers.loss_terms import note_terms

SHORTEST = 1e-12  # so that a vector of zeros has a cosine of 0 with any other
IGNORED_LOGIT = -1e30  # finite, since all of an anchor's candidates may be ignored


class Normalized(NamedTuple):
    units: Array  # (N, D), each of length 1
    lengths: Array  # (N, 1), of the vectors that they came from

    @classmethod
    def of(cls, x: Array) -> "Normalized":
        xp = array_module(x)
        x = xp.ascontiguousarray(x)
        lengths = xp.maximum(xp.sqrt((x * x).sum(axis=1, keepdims=True)), SHORTEST)
        return cls(x / lengths, lengths)

    def backward(self, dunits: Array) -> Array:
        along = (dunits * self.units).sum(axis=1, keepdims=True)  # this part would change only the length
        return (dunits - along * self.units) / self.lengths


def _matmul(a: Array, b: Array, factor: float) -> Array:
    backend = backend_for(a)
    out = backend.empty((len(a), b.shape[1]), a)
    backend.matmul(a, b, out, factor, False)
    return out


class ContrastiveLoss(Layer):
    """The InfoNCE loss, which moves each anchor towards its positives and away from the other candidates.

    By default, it is the ``MultipleNegativesRankingLoss`` of sentence-transformers. With several positives for each
    anchor, it is the supervised contrastive loss (Khosla et al., 2020).

    ::

        log_p[i] = log_softmax(scale * cosine(anchors[i], candidates))
        loss = -mean(mean(log_p[i, j] over the positives j) over the anchors i that have one)

    Parameters
    ----------
    scale : float, default 20.0
        The factor of the cosines, which is the inverse of the temperature.

    Examples
    --------
    >>> print(fastseq.ContrastiveLoss(scale=1).forward(np.eye(2), 3 * np.eye(2)).round(3))
    0.313
    """

    def __init__(self, scale: float = 20.0) -> None:
        self.scale = checks.positive("scale", scale)

    def forward(self, anchors: ArrayLike, candidates: ArrayLike, relevance: ArrayLike | None = None) -> np.float64:
        """Return the loss.

        Parameters
        ----------
        anchors : array of shape (N, D)
        candidates : array of shape (M, D)
        relevance : int array of shape (N, M), optional
            It is 1 where a candidate is a positive of an anchor, 0 where it is a negative, and -1 where it is ignored.
            By default, candidate i is the positive of anchor i, and all the others are its negatives.

        Returns
        -------
        float
        """
        anchors = checks.floats("anchors", anchors, ("N", "D"))
        candidates = checks.floats("candidates", candidates, ("M", anchors.shape[1]), anchors)
        N, M = len(anchors), len(candidates)
        if relevance is None and M < N:
            raise ValueError(f"each of the {N} anchors needs its positive, but there are {M} candidates")
        relevance = np.eye(N, M, dtype=int) if relevance is None else checks.integers("relevance", relevance, (N, M))
        relevance = to_cpu(relevance)
        if (bad := checks.outlier(relevance, -1, 2)) is not None:
            raise ValueError(f"relevance holds {bad}, but must be 1, 0 or -1")

        positives = (relevance > 0).sum(axis=1, keepdims=True)  # (N, 1)
        terms = int(np.count_nonzero(positives))
        targets = (relevance > 0) / np.maximum(positives * terms, 1)  # (N, M), which sum to 1
        targets = on_device_of(anchors, targets.astype(anchors.dtype.type))
        xp = array_module(anchors)
        first = Normalized.of(anchors)
        second = Normalized.of(candidates)
        logits = _matmul(first.units, second.units.T, self.scale)
        logits = xp.where(on_device_of(anchors, relevance < 0), IGNORED_LOGIT, logits)
        log_p = log_softmax(logits) if M else logits
        dlogits = targets.sum(axis=1, keepdims=True) * xp.exp(log_p) - targets
        self.save_for_backward((first, second, dlogits, self.scale))
        note_terms(terms)
        return as_loss((-targets * log_p).sum(dtype=xp.float64))

    def backward(self, dout: float = 1) -> tuple[Array, Array]:
        """Return the gradients of `anchors` and `candidates`. `dout` is the gradient of the loss, a single number."""
        first, second, dlogits, scale = self.saved_for_backward()
        factor = scale * checks.number("dout", dout)
        danchors = first.backward(_matmul(dlogits, second.units, factor))
        dcandidates = second.backward(_matmul(dlogits.T, first.units, factor))
        return danchors, dcandidates
