from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module


def embedding_forward(W: Array, ids: Array) -> Array:
    return W[ids]


def embedding_backward(ids: Array, dy: Array, dW: Array) -> None:
    dW[...] = 0
    array_module(dW).add.at(dW, ids, dy)
