import numpy as np

from fastseq.backends.contract import Array
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu.affine import affine_forward
from fastseq.backends.cpu.arrays import dense, matrix, new, rows

# Limits of the fused kernel: fewer rows would leave most SIMD lanes empty, and a wider x would not stay in cache.
FUSED_FEWEST_ROWS, FUSED_WIDEST = 5, 1024


def sigmoid(x: Array) -> Array:
    out = new(len(x))
    kernels.sigmoid(dense(x), out)
    return out


def softmax(x: Array) -> Array:
    out = new(*x.shape)
    kernels.softmax(rows(x), out)
    return out


def likeliest(logits: Array, count: int) -> tuple[Array, Array]:
    log_probs, ids = new(len(logits), count), np.empty((len(logits), count), np.int64)
    kernels.likeliest(rows(logits), log_probs, ids)
    return log_probs, ids


def affine_likeliest(x: Array, W: Array, b: Array, count: int) -> tuple[Array, Array]:
    if len(x) < FUSED_FEWEST_ROWS or len(W) > FUSED_WIDEST or count > kernels.MOST_RANKED:
        return likeliest(affine_forward(x, W, b), count)
    log_probs, ids = new(len(x), count), np.empty((len(x), count), np.int64)
    kernels.likeliest_outputs(rows(x), matrix(W), dense(b), log_probs, ids)
    return log_probs, ids
