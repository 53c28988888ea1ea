import numpy as np

from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.backends.devices import on_device_of


class KeyValueCache:
    """The keys and values of one decoding run. They stay where they were written, however the sequences are shuffled.

    Each attention layer has a table (capacity, 2 D). All share `places` (N, S), on the host: the row of the tables for
    each step of each sequence, or -1 past its end. Sequences with a common past share its rows.
    """

    def __init__(self, places: Array) -> None:
        self.tables: dict[object, Array] = {}
        self._capacity = 0
        self._move_to(places)

    @classmethod
    def empty(cls, sequences: int) -> "KeyValueCache":
        return cls(np.zeros((sequences, 0), np.int64))

    def _move_to(self, places: Array) -> None:
        self.places, self._uploaded = places, None

    def places_beside(self, x: Array) -> Array:
        """`places` on the device of x."""
        if self._uploaded is None:
            self._uploaded = on_device_of(x, self.places)
        return self._uploaded

    def select(self, rows: Array) -> None:
        """Goes on with these sequences, which may repeat."""
        self._move_to(self.places[rows])

    def add_steps(self, steps: int) -> None:
        """Gives the next steps of every sequence rows that none uses any more. Each layer must then `store` its own."""
        N = len(self.places)
        unused = np.ones(self._capacity, bool)
        unused[self.places] = False
        free = np.flatnonzero(unused)
        if len(free) < N * steps:
            capacity = 2 * (self._capacity - len(free) + N * steps)
            free, self._capacity = np.concatenate([free, np.arange(self._capacity, capacity)]), capacity
        self._move_to(np.concatenate([self.places, free[: N * steps].reshape(N, steps)], axis=1))

    def store(self, layer: object, kv: Array) -> None:
        """kv (N, T, 2 D) are the layer's keys and values for the last T steps."""
        table = self.tables.get(layer)
        if table is None or len(table) < self._capacity:
            old, table = table, backend_for(kv).empty((self._capacity, kv.shape[2]), kv)
            if old is not None:
                table[: len(old)] = old
            self.tables[layer] = table
        table[self.places_beside(kv)[:, -kv.shape[1] :]] = kv
