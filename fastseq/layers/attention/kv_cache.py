"""What a run of decoding keeps of the steps so far."""

import weakref
from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.backends.devices import is_array, on_device_of
from fastseq.layers.positions import table_rows
from fastseq.layers.sequences import Memory, Sequences

FEWEST_ROWS = 128  # of a table, so that a short text never has to move


class Places:
    """For each step of each sequence, (N, S), its row in a table of keys and values, or -1 past its end."""

    def __init__(self, on_host: Array) -> None:
        self.on_host = on_host
        self._uploaded: Array | None = None

    def beside(self, x: Array) -> Array:
        """On the device of x."""
        if self._uploaded is None:
            self._uploaded = on_device_of(x, self.on_host)
        return self._uploaded


class Step(NamedTuple):
    """What differs from one single step to the next, in arrays that a `Tape` can go on reading."""

    positions: Array  # (N,), as is the next
    new_rows: Array
    places: Array  # (N, room)


class Cache:
    """For `count` sequences that grow together, and that may attend to a `memory`.

    `states` is for any layer to keep its own in: under itself as the key, an array (N, ...) or a tuple of them.
    Attention's keys and values stay where they were written instead, however the sequences are shuffled, and
    sequences with a common past share them.
    """

    def __init__(self, count: int, memory: Memory | None = None) -> None:
        self.states: dict[Any, Any] = {}
        self._tables: dict[Any, Array] = {}  # for each attention layer: keys beside values
        self._capacity = 0  # rows of those that hold the sequences' own steps
        self._places = Places(np.zeros((checks.whole_number("count", count, 0), 0), np.int64))
        self._lengths = np.zeros(count, np.int64)
        self._new_rows = self._places  # in the tables, of the steps that are being read
        self._start_afresh()
        self._memory = memory
        self._memory_places = Places(np.zeros((count, 0), np.int64) if memory is None else _rows_of(memory.seq))
        if len(self._memory_places.on_host) != count:
            raise ValueError(f"memory has {len(self._memory_places.on_host)} sequences, but count is {count}")

    def _start_afresh(self) -> None:
        self._links: MutableMapping[Any, Any] = weakref.WeakKeyDictionary()  # for each chain of layers, made once
        self._step: Step | None = None
        self._newest_of: Callable[[], Any] = lambda: None

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a tape would not be joined to the copy's tables."""
        return {name: value for name, value in vars(self).items() if name not in ("_links", "_step", "_newest_of")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh()

    @property
    def _newest(self) -> Sequences:
        """What `advance` last gave."""
        return self._newest_of()

    @property
    def length(self) -> int:
        """The steps of the longest sequence, with those that are being read."""
        return self._places.on_host.shape[1]

    def advance(self, steps: ArrayLike) -> Sequences:
        """Makes room for more steps of every sequence, or for a number of each -> the `seq` of their rows"""
        places = self._places.on_host
        if np.ndim(steps):
            counts = checks.host_ids("steps", steps, 1 << 40, (len(places),), low=1, noun="count")
            most = int(counts.max(initial=1))
        else:
            most = checks.whole_number("steps", steps, 1)
            counts = np.full(len(places), most)
        seq = Sequences._unchecked(counts, most)
        owners = np.arange(len(places)).repeat(counts)
        seq.positions = self._lengths[owners] + seq._steps
        self._lengths = self._lengths + counts

        free = self._free_rows(seq.rows)
        grown = np.full((len(places), self._lengths.max() if len(places) else self.length + most), -1)
        grown[:, : self.length] = places
        grown[owners, seq.positions] = free
        self._places = Places(grown)
        self._new_rows = Places(free)
        seq.memory = self._memory
        seq.cache = self
        self._newest_of = weakref.ref(seq)  # or the two would hold each other, and outlive their run
        return seq

    def _free_rows(self, count: int) -> Array:
        unused = np.ones(self._capacity + 1, bool)  # the last entry takes the -1s
        unused[self._places.on_host] = False
        free = np.flatnonzero(unused[:-1])
        if len(free) < count:
            capacity = max(2 * (self._capacity - len(free) + count), FEWEST_ROWS)
            free = np.concatenate([free, np.arange(self._capacity, capacity)])
            self._capacity = capacity
        return free[:count]

    def select(self, rows: ArrayLike) -> None:
        """Goes on with these sequences, which may repeat."""
        chosen = checks.host_ids("rows", rows, len(self._places.on_host), ("R",), noun="row")
        self._lengths = self._lengths[chosen]
        self._places = Places(self._places.on_host[chosen, : self._lengths.max() if len(chosen) else None])
        self._memory_places = Places(self._memory_places.on_host[chosen])
        self.states = {layer: _selected(layer, state, chosen) for layer, state in self.states.items()}

    def rewind(self, length: int) -> None:
        """Forgets the steps after that many. A layer's entry in `states` cannot be taken back."""
        if checks.whole_number("length", length, 0, self.length) < self.length and self.states:
            raise ValueError(f"a {type(next(iter(self.states))).__name__} keeps a state, which cannot be rewound")
        self._links.clear()  # the model may have changed since the steps that are forgotten
        self._places = Places(self._places.on_host[:, :length])
        self._lengths = np.minimum(self._lengths, length)

    def _update_step(self) -> Step:
        """For the newest step. It is the same object as before, unless that has too little room."""
        shape = len(self._lengths), table_rows(self.length)
        if self._step is None or self._step.places.shape != shape:
            self._step = Step(np.empty(shape[0], np.int64), np.empty(shape[0], np.int64), np.empty(shape, np.int64))
        self._step.positions[...] = self._newest.positions
        self._step.new_rows[...] = self._new_rows.on_host
        self._step.places[:, : self.length] = self._places.on_host
        self._step.places[:, self.length :] = -1
        return self._step

    def _table_for(self, layer: Any, kv: Array) -> Array:
        """With room for its keys and values of the newest rows, (R, width)."""
        table = self._tables.get(layer)
        if table is None or len(table) < self._capacity:
            old = table
            table = self._tables[layer] = backend_for(kv).empty((self._capacity, kv.shape[1]), kv)
            if old is not None:
                table[: len(old)] = old
        return table


def _rows_of(seq: Sequences) -> Array:
    steps = np.arange(seq.lengths.max(initial=0))
    return np.where(steps < seq.lengths[:, None], seq.offsets[:-1, None] + steps, -1)


def _selected(layer: Any, state: Any, rows: Array) -> Any:
    if isinstance(state, list | tuple):
        return [_selected(layer, part, rows) for part in state]
    if state is not None and not (is_array(state) and state.ndim):
        raise TypeError(
            f"what {type(layer).__name__} keeps in cache.states must be an array (N, ...) or a tuple of them, "
            f"not {type(state).__name__}"
        )
    return None if state is None else state[on_device_of(state, rows)]
