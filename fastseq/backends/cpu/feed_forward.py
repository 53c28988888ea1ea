"""The activation and its gradient are applied by the products, to results that are still in cache."""

from collections.abc import Sequence

from fastseq.backends.contract import Activation, Array, Saved
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu.affine import affine_backward, affine_forward, write_weight_gradients
from fastseq.backends.cpu.arrays import dense, matrix, new


def _activated(x: Array, W: Array, b: Array, activation: Activation) -> tuple[Array, Array]:
    hidden = new(len(x), len(b))
    slopes = hidden if activation == "relu" else new(*hidden.shape)  # ReLU's can be read from its output
    kernels.matmul(matrix(x), matrix(W), hidden, dense(b), epilogue=(activation, False, slopes))
    return hidden, slopes


def activated_affine(x: Array, W: Array, b: Array, activation: Activation) -> tuple[Array, Array]:
    y, slopes = _activated(x, W, b, activation)
    return y, (y > 0).astype(y.dtype) if slopes is y else slopes


def feed_forward(x: Array, weights: Sequence[Array], activation: Activation) -> tuple[Array, Saved]:
    W1, b1, W2, b2 = weights
    hidden, slopes = _activated(x, W1, b1, activation)
    return affine_forward(hidden, W2, b2), (x, W1, W2, hidden, (activation, True, slopes))


def feed_forward_backward(saved: Saved, dy: Array, dweights: Sequence[Array]) -> Array:
    (x, W1, W2, hidden, epilogue), (dW1, db1, dW2, db2) = saved, dweights
    dy, dinner = matrix(dy), new(*hidden.shape)
    write_weight_gradients(hidden, dy, dW2, db2)
    kernels.matmul(dy, matrix(W2).T, dinner, epilogue=epilogue)
    return affine_backward(x, W1, dinner, dW1, db1)
