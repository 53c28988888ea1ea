from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module


def sigmoid(x: Array) -> Array:
    xp = array_module(x)
    small = xp.exp(-abs(x))  # never overflows
    return xp.where(x > 0, 1, small) / (1 + small)


def softmax(x: Array) -> Array:
    exps = array_module(x).exp(x - x.max(axis=1, keepdims=True))
    return exps / exps.sum(axis=1, keepdims=True)
