"""Shares the slots of a KV cache among sequences, and keeps those of finished ones for prompts that begin alike."""

from dataclasses import dataclass

import numpy as np

from fastseq.backends.contract import Array
from fastseq.layers.attention.kv_cache import FEWEST_SLOTS, Cache, CachedStep
from fastseq.layers.shared_prefixes import common_length

MOST_KEPT = 512  # finished sequences, since every new prompt is compared with each of them


@dataclass(eq=False)
class CachedText:
    """Tokens that the model has read from position 0, and the slots that hold their keys and values."""

    ids: Array  # (T,)
    slots: Array  # (T,)


class PrefixCache:
    """A slot is free when no text lists it. Finished texts are dropped, oldest first, to stay within `max_bytes`."""

    def __init__(self, max_bytes: float) -> None:
        self.cache = Cache(0)
        self._max_bytes = max_bytes
        self._users = np.zeros(0, np.int32)  # for each slot, how many texts list it
        self._keepers = np.zeros(0, np.int32)  # and how many of those are finished
        self._running: list[CachedText] = []
        self._kept: list[CachedText] = []  # the one that was used last comes last

    def open(self, prompt: Array) -> CachedText:
        """Returns a new text with the longest prefix of the prompt (T,) that is in the cache."""
        nothing = CachedText(prompt[:0], prompt[:0])
        best = max([nothing, *self._running, *self._kept], key=lambda text: common_length(text.ids, prompt))
        length = common_length(best.ids, prompt)
        length = self.cache.longest_prefix(best.slots[:length])
        if best in self._kept and 2 * length >= len(best.ids):
            self._kept.remove(best)
            self._kept.append(best)
        text = CachedText(best.ids[:length], best.slots[:length])
        self._users[text.slots] += 1
        self._running.append(text)
        return text

    def extend(self, additions: list[tuple[CachedText, list[int]]]) -> None:
        """Appends tokens to each text, and gives them free slots."""
        free = self._take_slots(sum(len(ids) for _, ids in additions))
        for text, ids in additions:
            text.ids = np.concatenate([text.ids, ids])
            text.slots = np.concatenate([text.slots, free[: len(ids)]])
            free = free[len(ids) :]

    def step_over(self, slots: list[Array], counts: list[int]) -> CachedStep:
        """Returns the `seq` of a pass that reads the last `counts` tokens of sequences with these slots."""
        lengths = [len(own) for own in slots]
        table = np.full((len(slots), max(lengths)), -1)
        for row, own in enumerate(slots):
            table[row, : len(own)] = own
        others = [text.slots for text in self._running + self._kept]
        return self.cache.step_over(table, np.array(lengths), np.array(counts), others)

    def _take_slots(self, count: int) -> Array:
        """It takes the lowest slots, so that the memory behind the others is never touched."""
        used = np.count_nonzero(self._users)
        if used + count > self.cache.capacity:
            self.reserve(count)
        free = np.flatnonzero(self._users[: used + count] == 0)[:count]
        self._users[free] = 1
        self.cache.clear(free)
        return free

    def reserve(self, count: int) -> None:
        """Makes room for `count` more tokens at once, since each enlargement copies the cache."""
        needed = int(np.count_nonzero(self._users)) + count
        if needed > self.cache.capacity:
            self.cache.capacity = max(2 * needed, FEWEST_SLOTS)
            self._users = np.pad(self._users, (0, self.cache.capacity - len(self._users)))
            self._keepers = np.pad(self._keepers, (0, self.cache.capacity - len(self._keepers)))

    def truncate(self, text: CachedText, length: int) -> None:
        if length < len(text.ids):
            self._users[text.slots[length:]] -= 1
            text.ids = text.ids[:length]
            text.slots = text.slots[:length]

    def close(self, text: CachedText) -> None:
        """Keeps a finished text. The newest one stays even past the limit, since its memory was in use anyway."""
        self._running.remove(text)
        room = int(self._max_bytes / max(self.cache.token_bytes, 1))
        for older in [older for older in self._kept if common_length(older.ids, text.ids) == len(older.ids)]:
            self._drop(older)
        self._kept.append(text)
        self._keepers[text.slots] += 1
        while len(self._kept) > MOST_KEPT or (len(self._kept) > 1 and np.count_nonzero(self._keepers) > room):
            self._drop(self._kept[0])

    def _drop(self, text: CachedText) -> None:
        self._kept.remove(text)
        self._keepers[text.slots] -= 1
        self.truncate(text, 0)
