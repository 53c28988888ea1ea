import numpy as np

from fastseq.backends.contract import Array
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu.arrays import dense, new, rows


def sigmoid(x: Array) -> Array:
    out = new(len(x))
    kernels.sigmoid(dense(x), out)
    return out


def softmax(x: Array) -> Array:
    out = new(*x.shape)
    kernels.softmax(rows(x), out)
    return out


def likeliest(scores: Array, count: int) -> tuple[Array, Array]:
    log_probs, ids = new(len(scores), count), np.empty((len(scores), count), np.int64)
    kernels.likeliest(rows(scores), log_probs, ids)
    return log_probs, ids
