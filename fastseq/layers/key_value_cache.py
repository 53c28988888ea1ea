import numpy as np

from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.backends.devices import on_device_of

SMALLEST_CAPACITY = 8


class KeyValueCache:
    """The keys and values that each attention layer has made during one decoding run."""

    def __init__(self) -> None:
        self.of_memory: dict[object, Array] = {}  # they never change
        self._own: dict[object, tuple[Array, int]] = {}  # (N, capacity, 2 D), and the steps in use

    def extended(self, layer: object, kv: Array) -> Array:
        """Adds the new steps (N, T, 2 D), and gives all of them so far."""
        store, old = self._own.get(layer, (kv[:, :0], 0))
        steps = old + kv.shape[1]
        if steps > store.shape[1]:
            larger = backend_for(kv).empty((len(kv), max(steps * 3 // 2, SMALLEST_CAPACITY), kv.shape[2]), kv)
            larger[:, :old] = store[:, :old]
            store = larger
        store[:, old:steps] = kv
        self._own[layer] = store, steps
        return store[:, :steps]

    def select(self, rows: Array) -> None:
        """Goes on with these sequences, which may repeat. It copies only the steps in use, and room for one more."""
        for layer, (store, steps) in self._own.items():
            N, capacity, width = store.shape
            copied = on_device_of(store, np.arange(steps + 1).clip(0, max(steps - 1, 0)))
            places = (on_device_of(store, rows)[:, None] * capacity + copied).ravel()
            chosen = backend_for(store).embedding_forward(store.reshape(N * capacity, width), places)
            self._own[layer] = chosen.reshape(len(rows), steps + 1, width), steps
