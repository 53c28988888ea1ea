from fastseq.backends import reference
from fastseq.backends.contract import Activation, Array, Elementwise
from fastseq.backends.cuda.arrays import dense, new
from fastseq.backends.cuda.launcher import launch

# These numbers match the enum in kernels/common.cuh.
IDENTITY = 0
FUNCTIONS = {"relu": 1, "gelu": 2, "gelu_tanh": 3, "swish": 4, "tanh": 5}


def activate(x: Array, function: Elementwise) -> Array:
    if function not in FUNCTIONS:
        return reference.activate(x, function)
    y = new(len(x))
    launch("activate", len(x), FUNCTIONS[function], dense(x), y)
    return y


def activate_backward(x: Array, dy: Array, function: Elementwise) -> Array:
    if function not in FUNCTIONS:
        return reference.activate_backward(x, dy, function)
    dx = new(len(x))
    launch("activate_backward", len(x), FUNCTIONS[function], dense(x), dense(dy), dx)
    return dx


def gate(x: Array, activation: Activation) -> Array:
    y = new(len(x), x.shape[1] // 2)
    launch("gate", y.size, y.shape[1], FUNCTIONS[activation], dense(x), y)
    return y


def gate_backward(x: Array, dy: Array, activation: Activation) -> Array:
    dx = new(*x.shape)
    launch("gate_backward", dy.size, dy.shape[1], FUNCTIONS[activation], dense(x), dense(dy), dx)
    return dx
