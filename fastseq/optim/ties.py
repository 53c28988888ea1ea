"""Arrays are tied if they are the same memory, or its transpose. Equal values are no tie."""

from collections.abc import Hashable, Sequence
from functools import cache
from typing import NamedTuple

from fastseq.backends import start_apart
from fastseq.backends.contract import Array
from fastseq.backends.devices import address_of


class Tie(NamedTuple):
    first: int  # the position of the first array on the same memory
    transposed: bool  # whether this one is that one's transpose


@cache
def _own_tie(position: int) -> Tie:
    return Tie(position, False)


def _layout(x: Array) -> Hashable:
    """Equal for the same elements in the same arrangement."""
    strides = tuple(stride if length > 1 else 0 for length, stride in zip(x.shape, x.strides, strict=True))
    return address_of(x), x.dtype, x.shape, strides


def same_elements(x: Array, y: Array) -> bool:
    if x.base is None and y.base is None:
        return x is y
    return _layout(x) == _layout(y)


def find_ties(arrays: Sequence[Array]) -> list[Tie]:
    """One for each array. An array with no tie has its own position as `first`."""
    known: dict[Hashable, Tie] = {}
    if all([x.base is None for x in arrays]):  # the usual case, which needs no addresses
        return [known.setdefault(id(x), _own_tie(i)) for i, x in enumerate(arrays)]
    if start_apart(arrays):
        return list(map(_own_tie, range(len(arrays))))
    ties = []
    for i, x in enumerate(arrays):
        ties.append(known.setdefault(_layout(x), Tie(i, False)))
        known.setdefault(_layout(x.T), Tie(i, True))
    return ties


def untied(arrays: Sequence[Array]) -> list[Array]:
    """Each tied array once."""
    return [arrays[i] for i, tie in enumerate(find_ties(arrays)) if tie.first == i]
