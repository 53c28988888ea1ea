from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module


def empty(shape: tuple[int, ...], like: Array) -> Array:
    return array_module(like).empty(shape, like.dtype.type)
