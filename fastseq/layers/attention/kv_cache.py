"""The KV cache, which holds the keys and values of the tokens that have been decoded so far.

Each attention layer has a buffer of slots, and a slot holds one token's key and value. A sequence is a list of slots.
Beam search therefore reorders only those lists. Sequences with a common prefix share its slots, and no key is moved.

A buffer is laid out by head, so that a long text is read as one stream for each. If a layer's weights are compressed,
its keys and values are kept in bfloat16. Layers with a sliding window have smaller buffers: see windows.py.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.compressed import CompressedWeight
from fastseq.backends.contract import Array
from fastseq.backends.devices import is_array, on_device_of
from fastseq.layers.attention.windows import Window, resized
from fastseq.layers.base import Layer
from fastseq.layers.sequences import Memory, Sequences

FEWEST_SLOTS = 128  # so that a short text never needs a larger buffer


class Slots:
    """Indices into the buffers. They are copied to a GPU once, when they are first used there."""

    def __init__(self, on_host: Array) -> None:
        self.on_host = on_host
        self._on_device: Array | None = None

    def on_device_of(self, x: Array) -> Array:
        if self._on_device is None:
            self._on_device = on_device_of(x, self.on_host)
        return self._on_device


class CachedKeys(NamedTuple):
    """Where a layer finds the keys that the newest tokens can see."""

    new_slots: Slots  # (R,), for the newest tokens
    slots: Slots  # (N, S), for the earlier tokens and then the newest, with -1 past a sequence's end
    lengths: Array  # (N,): how many slots each sequence has


class CachedStep(Sequences):
    """The `seq` of the newest tokens, as returned by `Cache.advance`."""

    cache: "Cache"
    number: int  # the value of `cache.changes` when this step was made
    keys: dict[int | None, CachedKeys]  # by the size of the window, or None for all the tokens
    memory_slots: Slots  # (N, S), for the tokens of the memory, with -1 past a sequence's end

    def keys_within(self, size: int | None) -> CachedKeys:
        """Return the keys for a layer whose window has this size. Layers with the same size share the result."""
        if size is not None and size not in self.keys:
            window = self.cache.window(size, self)
            whole = self.keys[None]
            places, lengths = window.visible_places(whole.slots.on_host, whole.lengths, self.lengths)
            self.keys[size] = CachedKeys(Slots(window.places[whole.new_slots.on_host]), Slots(places), lengths)
        return self.keys[size]


class Cache:
    """A KV cache, which lets a model decode new tokens without reading the earlier ones again.

    Sampling and the searches manage a cache for you. To use one directly, call `advance` before each step, and pass its
    result to the layers as `seq`. Each attention layer then stores its keys and values here. A step that attends from
    the cache has no backward pass.

    Parameters
    ----------
    count : int
        The number of sequences, N.
    memory : Memory, optional
        An encoder's output with `count` sequences, for a decoder to attend to.

    Attributes
    ----------
    states : dict
        Where any other layer keeps what it needs of the earlier tokens, with the layer itself as the key. Each value
        must be an array of shape (N, ...) or a tuple of such arrays, so that `select` can reorder it.

    Examples
    --------
    Prefill two tokens, and then decode a third. The result matches a pass over all three.

    >>> attention = fastseq.Fresh(8).attention(2, causal=True)
    >>> x = np.random.randn(3, 8)
    >>> cache = fastseq.Cache(1)
    >>> prefill = attention.forward(x[:2], seq=cache.advance(2))
    >>> third = attention.forward(x[2:], seq=cache.advance(1))
    >>> np.allclose(third, attention.forward(x[None])[:, 2], atol=1e-4)
    True
    """

    def __init__(self, count: int, memory: Memory | None = None) -> None:
        self.states: dict[Any, Any] = {}
        self.buffers: dict[object, Array] = {}  # for each attention layer: as the op `store_in_cache` describes
        self._windows: dict[int, Window] = {}  # by size
        self.capacity = 0  # slots
        self.changes = 0
        self._slots = np.zeros((checks.whole_number("count", count, 0), 0), np.int64)
        self._lengths = np.zeros(count, np.int64)
        self._memory = memory
        self._memory_slots = Slots(self._slots if memory is None else _rows_of(memory.seq))
        if len(self._memory_slots.on_host) != count:
            raise ValueError(f"memory has {len(self._memory_slots.on_host)} sequences, but count is {count}")

    @property
    def length(self) -> int:
        """The number of tokens in the longest sequence, including the newest ones."""
        return self._slots.shape[1]

    @property
    def nbytes(self) -> int:
        """The size of all the layers' buffers in bytes, including their room for more tokens."""
        return sum(buffer.nbytes for buffer in self._all_buffers())

    def _all_buffers(self) -> Iterator[Array]:
        yield from self.buffers.values()
        for window in self._windows.values():
            yield from window.buffers.values()

    @property
    def token_bytes(self) -> int:
        """What one token takes in all the layers together.

        :meta private:
        """
        return sum(buffer.nbytes // buffer.shape[1] for buffer in self._all_buffers())

    @property
    def generation(self) -> tuple[int, int]:
        """A value that changes whenever a buffer is replaced by another array.

        :meta private:
        """
        return self.capacity, sum(window.moves for window in self._windows.values())

    def advance(self, steps: ArrayLike) -> CachedStep:
        """Make room for new tokens, and return the `seq` that describes them.

        Parameters
        ----------
        steps : int, or int array of shape (N,)
            The number of new tokens for every sequence, or a number for each one. Each number must be at least 1.

        Returns
        -------
        Sequences
            The `seq` to pass with the new packed tokens. It is valid until the cache next changes.
        """
        N = len(self._slots)
        if np.ndim(steps):
            counts = checks.host_ids("steps", steps, 1 << 40, (N,), low=1, noun="count")
            most = int(counts.max(initial=1))
        else:
            most = checks.whole_number("steps", steps, 1)
            counts = np.full(N, most)
        lengths = self._lengths + counts
        steps_so_far = np.arange(lengths.max() if N else self.length + most)
        slots = np.full((N, len(steps_so_far)), -1)
        slots[:, : self.length] = self._slots
        is_new = (self._lengths[:, None] <= steps_so_far) & (steps_so_far < lengths[:, None])
        slots[is_new] = self._free_slots(int(counts.sum()))
        return self.step_over(slots, lengths, counts)

    def step_over(self, slots: Array, lengths: Array, counts: Array, others: Sequence[Array] = ()) -> CachedStep:
        """Return the `seq` of the last `counts` (N,) tokens of sequences whose slots (N, S) the caller has chosen.

        Attention stores all the new keys before it reads any. So one sequence may list a slot that another one fills.
        `others` has the slots of each sequence that takes no part in this step, but may go on later.

        :meta private:
        """
        self._slots = slots
        self._lengths = lengths
        self.changes += 1
        seq = CachedStep._unchecked(counts, int(counts.max(initial=1)))
        owners = np.arange(len(counts)).repeat(counts)
        seq.positions = (lengths - counts)[owners] + seq._steps
        seq.cache = self
        seq.number = self.changes
        new_slots = slots[owners, seq.positions]
        seq.keys = {None: CachedKeys(Slots(new_slots), Slots(slots), lengths)}
        for window in self._windows.values():
            earlier = [own[:length] for own, length in zip(slots, lengths - counts, strict=True)]
            window.place(new_slots, [*earlier, *others])
        seq.memory = self._memory
        seq.memory_slots = self._memory_slots
        return seq

    def window(self, size: int, seq: CachedStep) -> Window:
        """Return the part of the cache for windows of this size, which is made when a layer first asks for it.

        :meta private:
        """
        if size not in self._windows:
            self._windows[size] = Window(size, self.capacity)
            self._windows[size].place(seq.keys[None].new_slots.on_host, [])
        return self._windows[size]

    def clear(self, slots: Array) -> None:
        """Note that these slots are about to hold new tokens.

        :meta private:
        """
        for window in self._windows.values():
            window.clear(slots, self.capacity)

    def longest_prefix(self, slots: Array) -> int:
        """Return how many of a text's slots (T,) it can go on from. That is all, unless a window has moved past them.

        :meta private:
        """
        possible = np.ones(len(slots) + 1, bool)
        for window in self._windows.values():
            possible &= window.can_continue(slots)
        return int(np.flatnonzero(possible)[-1])

    def _free_slots(self, count: int) -> Array:
        unused = np.ones(self.capacity + 1, bool)  # the extra entry absorbs the -1s of padding
        unused[self._slots] = False
        free = np.flatnonzero(unused[:-1])
        if len(free) < count:
            capacity = max(2 * (self.capacity - len(free) + count), FEWEST_SLOTS)
            free = np.concatenate([free, np.arange(self.capacity, capacity)])
            self.capacity = capacity
        self.clear(free[:count])
        return free[:count]

    def select(self, rows: ArrayLike) -> None:
        """Keep only the sequences at the batch indices `rows`, in that order.

        An index may repeat, as when beam search extends one hypothesis in several ways.
        """
        chosen = checks.host_ids("rows", rows, len(self._slots), ("R",), noun="row")
        self._lengths = self._lengths[chosen]
        self._slots = self._slots[chosen, : self._lengths.max() if len(chosen) else None]
        self._memory_slots = Slots(self._memory_slots.on_host[chosen])
        self.states = {layer: _selected(layer, state, chosen) for layer, state in self.states.items()}
        self.changes += 1

    def rewind(self, length: int) -> None:
        """Discard everything after the first `length` tokens of each sequence.

        This raises a `ValueError` if there are entries in `states`, which cannot be rewound, or if a layer with a
        window has already dropped keys that it would need again. It keeps enough to discard the last 32 tokens.
        """
        if obstacle := self._why_not_rewind(checks.whole_number("length", length, 0, self.length)):
            raise ValueError(obstacle)
        self._slots = self._slots[:, :length]
        self._lengths = np.minimum(self._lengths, length)
        self.changes += 1

    def _why_not_rewind(self, length: int) -> str | None:
        if length < self.length and self.states:
            return f"a {type(next(iter(self.states))).__name__} keeps a state, which cannot be rewound"
        for slots, own_length in zip(self._slots, self._lengths, strict=True) if self._windows else ():
            kept = slots[: min(length, own_length)]
            if self.longest_prefix(kept) < len(kept):
                return f"a layer with a window has dropped the keys before token {length}; start decoding again"
        return None

    def buffer_for(self, layer: Layer, kv: Array, head_width: int, window: int | None) -> Array:
        """Return the layer's buffer, enlarged if necessary. `kv` (R, width) holds the newest keys and values.

        :meta private:
        """
        owner = self if window is None else self._windows[window]
        old = owner.buffers.get(layer)
        if old is None:
            if len(np.unique(self._slots[self._slots >= 0])) > len(kv):
                raise RuntimeError(f"this {type(layer).__name__} has not seen the earlier tokens; start decoding again")
            owner.buffers[layer] = new_buffer(layer, owner.capacity, kv, head_width)
        elif old.shape[1] < owner.capacity:
            owner.buffers[layer] = resized(old, owner.capacity, old)
        return owner.buffers[layer]


def new_buffer(layer: Layer, slots: int, kv: Array, head_width: int) -> Array:
    """Return an empty buffer for keys and values like `kv` (R, 2 * kv_heads * head_width)."""
    heads = kv.shape[1] // head_width
    is_compressed = any(isinstance(param, CompressedWeight) for param in layer.params)
    if is_compressed and kv.dtype == np.float32 and head_width % 2 == 0:
        return backend_for(kv).empty((heads, slots, head_width // 2), kv).view(np.uint32)
    return backend_for(kv).empty((heads, slots, head_width), kv)


def _rows_of(seq: Sequences) -> Array:
    steps = np.arange(seq.lengths.max(initial=0))
    return np.where(steps < seq.lengths[:, None], seq.offsets[:-1, None] + steps, -1)


def _selected(layer: object, state: Any, rows: Array) -> Any:
    if isinstance(state, list | tuple):
        return [_selected(layer, part, rows) for part in state]
    if state is not None and not (is_array(state) and state.ndim):
        raise TypeError(
            f"what {type(layer).__name__} keeps in cache.states must be an array (N, ...) or a tuple of them, "
            f"not {type(state).__name__}"
        )
    return None if state is None else state[on_device_of(state, rows)]
