"""Caches copies of weights in the order that matmul reads them, for as long as the weights cannot change."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from fastseq.backends.contract import Array
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu.arrays import matrix, new
from fastseq.backends.devices import address_of, memory_of

SMALLEST = 1 << 14  # floats; a smaller matrix stays in cache, where packing costs little


class Fixed(NamedTuple):
    """A weight's memory, and a packed copy of each view of it that a matmul has used."""

    memory: Array
    copies: dict[Hashable, Array]  # keyed by the view's layout and the strip width


_fixed: ContextVar[dict[int, Fixed] | None] = ContextVar("fixed", default=None)  # keyed by the id of the memory


@contextmanager
def keeping_packed(weights: Sequence[Array]) -> Iterator[None]:
    owners = [memory_of(W) for W in weights if W.size == memory_of(W).size]  # the rest of a larger array may change
    token = _fixed.set({id(owner): Fixed(owner, {}) for owner in owners} | (_fixed.get() or {}))
    try:
        yield
    finally:
        _fixed.reset(token)


def packed_copy(W: Array) -> Array | None:
    """Returns W's packed copy, which is made on first use, or None if W is small or may change."""
    fixed = _fixed.get()
    if fixed is None or W.size < SMALLEST or id(memory_of(W)) not in fixed:
        return None
    copies = fixed[id(memory_of(W))].copies
    width = kernels.strip_width()
    view = address_of(W), W.shape, W.strides, width
    if view not in copies:
        strips = new(-(-W.shape[1] // width), len(W), width)
        kernels.pack(matrix(W), strips)
        copies[view] = strips
    return copies[view]
