"""One kernel computes function(x) * factors. A gate applies it to the two halves of its input."""

from fastseq.backends import reference
from fastseq.backends.contract import Activation, Array, Elementwise
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu.arrays import dense, new, rows

FUNCTIONS = frozenset(kernels.function_names())  # the functions in csrc/kernels/functions.h


def activate(x: Array, function: Elementwise) -> Array:
    if function not in FUNCTIONS:
        return reference.activate(x, function)
    y = new(len(x))
    kernels.activate(function, dense(x)[None], None, y[None])
    return y


def activate_backward(x: Array, dy: Array, function: Elementwise) -> Array:
    if function not in FUNCTIONS:
        return reference.activate_backward(x, dy, function)
    dx = new(len(x))
    kernels.activate_backward(function, dense(x)[None], None, dense(dy)[None], dx[None], None)
    return dx


def gate(x: Array, activation: Activation) -> Array:
    x = rows(x)
    F = x.shape[1] // 2
    y = new(len(x), F)
    kernels.activate(activation, x[:, :F], x[:, F:], y)
    return y


def gate_backward(x: Array, dy: Array, activation: Activation) -> Array:
    x = rows(x)
    F = x.shape[1] // 2
    dx = new(*x.shape)
    kernels.activate_backward(activation, x[:, :F], x[:, F:], rows(dy), dx[:, :F], dx[:, F:])
    return dx
