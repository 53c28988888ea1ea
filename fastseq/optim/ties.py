"""Finds tied weights: arrays that are the same memory, or its transpose. Equal values do not tie arrays."""

from collections.abc import Hashable, Sequence
from functools import cache
from typing import NamedTuple

from fastseq.backends import start_apart
from fastseq.backends.compressed import CompressedWeight
from fastseq.backends.contract import Array
from fastseq.backends.devices import address_of


class Tie(NamedTuple):
    first: int  # the position of the first array on the same memory
    transposed: bool  # whether this array is the transpose of that first one


@cache
def _own_tie(position: int) -> Tie:
    return Tie(position, False)


def _layout(x: Array) -> Hashable:
    """Returns a key that is equal for arrays with the same memory in the same arrangement."""
    if isinstance(x, CompressedWeight):
        return id(x.codes), x.first, x.width, x.is_transposed
    strides = tuple(stride if length > 1 else 0 for length, stride in zip(x.shape, x.strides, strict=True))
    return address_of(x), x.dtype, x.shape, strides


def _owns_memory(x: Array) -> bool:
    return getattr(x, "base", x) is None


def same_elements(x: Array, y: Array) -> bool:
    if _owns_memory(x) and _owns_memory(y):
        return x is y
    return _layout(x) == _layout(y)


def find_ties(arrays: Sequence[Array]) -> list[Tie]:
    """Returns a `Tie` for each array. An untied array has its own position as `first`."""
    known: dict[Hashable, Tie] = {}
    if all(map(_owns_memory, arrays)):  # the usual case, which needs no addresses
        return [known.setdefault(id(x), _own_tie(i)) for i, x in enumerate(arrays)]
    if start_apart(arrays):
        return list(map(_own_tie, range(len(arrays))))
    ties = []
    for i, x in enumerate(arrays):
        ties.append(known.setdefault(_layout(x), Tie(i, False)))
        known.setdefault(_layout(x.T), Tie(i, True))
    return ties


def untied(arrays: Sequence[Array]) -> list[Array]:
    """Returns the arrays with each tied array listed once."""
    return [arrays[i] for i, tie in enumerate(find_ties(arrays)) if tie.first == i]
