"""The part of a KV cache that serves layers with a sliding window, and keeps only the keys that they can still see.

The cache gives every token a slot. A `Window` maps the recent slots to places in much smaller buffers. New tokens take
the next places. When the buffers are full, the tokens that are still needed move to the front of new ones.
"""

from collections.abc import Iterable

import numpy as np

from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.backends.devices import on_device_of

NOT_STORED = -1
FORGOTTEN = -2
REWIND = 32  # tokens that are kept before the window, so that a rejected draft or a last word can be taken back
FEWEST_SPARE = 128  # places, so that the tokens seldom move


class Window:
    """The buffers of all the layers whose window has one size."""

    def __init__(self, size: int, slots: int) -> None:
        self.size = size
        self.buffers: dict[object, Array] = {}  # for each layer: (2 * kv_heads, capacity, words)
        self.places = np.full(slots, NOT_STORED)  # for each slot of the cache
        self.capacity = 0
        self.moves = 0  # how often the buffers have been replaced
        self._used = 0

    def clear(self, slots: Array, cache_capacity: int) -> None:
        """Forget what was in the slots that are about to hold new tokens."""
        if missing := cache_capacity - len(self.places):
            self.places = np.concatenate([self.places, np.full(missing, NOT_STORED)])
        self.places[slots] = NOT_STORED

    def place(self, new_slots: Array, texts: Iterable[Array]) -> None:
        """Give each new slot a place. `texts` has the slots of every sequence that goes on, without its new ones."""
        if self._used + len(new_slots) > self.capacity:
            self._make_room(len(new_slots), texts)
        self.places[new_slots] = self._used + np.arange(len(new_slots))
        self._used += len(new_slots)

    def _make_room(self, count: int, texts: Iterable[Array]) -> None:
        is_needed = np.zeros(len(self.places), bool)
        for slots in texts:
            is_needed[slots[-(self.size - 1 + REWIND) :]] = True
        is_stored = self.places >= 0
        kept = np.flatnonzero(is_stored & is_needed)
        old_places = self.places[kept]
        self.places[is_stored] = FORGOTTEN
        self.places[kept] = np.arange(len(kept))
        self._used = len(kept)
        self.capacity = len(kept) + count + max(len(kept) // 4, FEWEST_SPARE)
        self.moves += 1
        for layer, old in self.buffers.items():
            self.buffers[layer] = resized(old, self.capacity, old[:, on_device_of(old, old_places)])

    def visible_places(self, slots: Array, lengths: Array, counts: Array) -> tuple[Array, Array]:
        """Find the keys that the last `counts` (N,) tokens of each sequence can see, given all its slots (N, S).

        Return their places (N, at most S), with -1 past a sequence's end, and how many each sequence has (N,).
        """
        seen = np.minimum(lengths, counts + self.size - 1)
        steps = np.arange(min(slots.shape[1], counts.max(initial=1) + self.size - 1))
        is_seen = steps < seen[:, None]
        columns = np.where(is_seen, (lengths - seen)[:, None] + steps, 0)
        places = self.places[np.take_along_axis(slots, columns, axis=1)]
        return np.where(is_seen, places, -1), seen

    def can_continue(self, slots: Array) -> Array:
        """Return for each length from 0 to T whether a text with that many of the slots (T,) still has its window."""
        forgotten = np.concatenate([[0], np.cumsum(self.places[slots] == FORGOTTEN)])  # before each position
        first_seen = np.maximum(np.arange(len(forgotten)) - (self.size - 1), 0)
        return forgotten == forgotten[first_seen]


def resized(buffer: Array, slots: int, contents: Array) -> Array:
    """Return a buffer of the same kind with this many slots, of which the first hold `contents`."""
    heads, _, words = buffer.shape
    floats = buffer.view(np.float32) if buffer.dtype.kind == "u" else buffer
    new = backend_for(floats).empty((heads, slots, words), floats).view(buffer.dtype)
    new[:, : contents.shape[1]] = contents
    return new
