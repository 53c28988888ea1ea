import numpy as np

from fastseq.backends.contract import Array, Saved, Scalar
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu.arrays import new, rows

FEW_ROWS = 8  # which Python adds up sooner than NumPy starts


def loss_forward(scores: Array, labels: Array, smoothing: float) -> tuple[Scalar, Saved]:
    scores = rows(scores)
    stats = new(len(labels), 2)
    losses = np.empty(len(labels))
    count = kernels.loss_forward(scores, labels, smoothing, stats, losses) or 1
    total = sum(losses.tolist()) if len(losses) < FEW_ROWS else float(np.add.reduce(losses))
    return total / count, (scores, labels, smoothing, stats, count)


def loss_backward(saved: Saved, dloss: float) -> Array:
    scores, labels, smoothing, stats, count = saved
    dscores = new(*scores.shape)
    kernels.loss_backward(scores, labels, smoothing, stats, dloss / count, dscores)
    return dscores
