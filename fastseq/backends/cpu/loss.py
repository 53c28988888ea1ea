import numpy as np

from fastseq.backends.contract import Array, Saved, Scalar
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu.arrays import new, rows

FEW_ROWS = 8  # below this, Python's sum is faster than a call to NumPy


def loss_forward(logits: Array, labels: Array, smoothing: float) -> tuple[Scalar, Saved]:
    logits = rows(logits)
    stats = new(len(labels), 2)
    losses = np.empty(len(labels))
    count = kernels.loss_forward(logits, labels, smoothing, stats, losses) or 1
    total = sum(losses.tolist()) if len(losses) < FEW_ROWS else float(np.add.reduce(losses))
    return total / count, (logits, labels, smoothing, stats, count)


def loss_backward(saved: Saved, dloss: float) -> Array:
    logits, labels, smoothing, stats, count = saved
    dlogits = new(*logits.shape)
    kernels.loss_backward(logits, labels, smoothing, stats, dloss / count, dlogits)
    return dlogits
