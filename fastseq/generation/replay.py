"""Every decoding step makes the same kernel calls on new numbers. So one step is recorded, and the others replay it.

That skips the layers' Python, which is about a third of a small int8 model's time. There is no second implementation to
keep right: the recording is made from the ordinary `forward`.
"""

import copy
from collections.abc import Iterable
from itertools import chain
from operator import is_
from typing import Any, Protocol

import numpy as np

from fastseq.backends import runs_on_cpu_kernels
from fastseq.backends.contract import Array
from fastseq.backends.tape import Tape
from fastseq.layers.attention.kv_cache import CachedKeys, CachedStep, Slots
from fastseq.layers.declarations import declares
from fastseq.layers.helpers import copied
from fastseq.layers.positions import LONGEST_TABLE, rounded_length
from fastseq.layers.tree import AnyLayer, attributes, layers_in
from fastseq.layers.weight_lists import own_lists

MOST_SEQUENCES = 16  # with more, Python's share of the time is small, and the recording's arrays are not
_verified: set[frozenset[type]] = set()  # the sets of layer classes whose replay has matched their forward


class Decoder(Protocol):
    def decoder_layers(self) -> list[AnyLayer]: ...

    def decoder_forward(self, x: Array, seq: Any, needs_dx: bool) -> Array: ...


class Recording:
    """The kernel calls of one step, with the arrays that they read. Each later step is copied into those."""

    def __init__(self, model: Decoder, x: Array, seq: CachedStep) -> None:
        self.x = copied(x)
        self.seq = copy.copy(seq)
        self.seq.positions = seq.positions.copy()
        whole = seq.keys[None]
        self.room = rounded_length(seq.cache.length)  # the longest sequence that this can replay
        slots = np.empty((seq.rows, self.room), np.int64)
        self.seq.keys = {None: CachedKeys(Slots(whole.new_slots.on_host.copy()), Slots(slots), whole.lengths)}
        self.load(x, seq)
        self.tape = Tape()
        with self.tape.recording():
            self.out = model.decoder_forward(self.x, self.seq, False)

    def load(self, x: Array, seq: CachedStep) -> None:
        self.x[...] = x
        self.seq.number = seq.number
        self.seq.positions[...] = seq.positions
        for window, recorded in self.seq.keys.items():
            keys = seq.keys_within(window)
            width = keys.slots.on_host.shape[1]
            recorded.new_slots.on_host[...] = keys.new_slots.on_host
            recorded.slots.on_host[:, :width] = keys.slots.on_host
            recorded.slots.on_host[:, width:] = -1


class Replay:
    """Wraps a model's `decoder_forward`. It replays if the model and all its decoder's layers are `replayable`."""

    def __init__(self, model: Decoder) -> None:
        self._model = model
        self._recordings: dict[tuple[int, ...], Recording] = {}  # by the shape of the input
        self._buffers: object = None  # identifies the cache's arrays, which the recordings point to
        self._can_replay = False
        self._classes: frozenset[type] = frozenset()
        self._containers: list[Iterable[object]] = []  # everything that holds a layer, a weight or a setting
        self._contents: list[object] = []

    def __reduce__(self) -> tuple[type, tuple[Decoder]]:
        """A copy records again, since the recording points to this model's arrays."""
        return Replay, (self._model,)

    def __call__(self, x: Array, seq: CachedStep) -> Array:
        """Returns the hidden states of the newest tokens, given their embeddings (R, D)."""
        is_small_step = seq.shape[1] == 1 and seq.rows <= MOST_SEQUENCES and seq.cache.length < LONGEST_TABLE
        if not (is_small_step and seq.memory is None and not seq.cache.states and runs_on_cpu_kernels(x)):
            return self._model.decoder_forward(x, seq, False)
        if self._buffers != (seq.cache, seq.cache.generation) or self._model_has_changed():
            return self._start_again(x, seq)
        if not self._can_replay:
            return self._model.decoder_forward(x, seq, False)

        recording = self._recordings.get(x.shape)
        if recording is None or recording.room < seq.cache.length:
            return self._record(x, seq)
        needs_check = self._classes not in _verified and not np.array_equal(x, recording.x)
        recording.load(x, seq)
        recording.tape.replay()
        if needs_check:
            self._verify(recording)
        return copied(recording.out)

    def _model_has_changed(self) -> bool:
        contents = list(chain.from_iterable(self._containers))
        return len(contents) != len(self._contents) or not all(map(is_, contents, self._contents))

    def _start_again(self, x: Array, seq: CachedStep) -> Array:
        self._recordings = {}
        self._buffers = None
        layers = layers_in(*self._model.decoder_layers())
        self._can_replay = declares(self._model, "replayable") and all(map(_can_replay, layers))
        out = self._record(x, seq) if self._can_replay else self._model.decoder_forward(x, seq, False)
        layers.append(self._model)
        self._classes = frozenset(map(type, layers))
        self._containers = [container for layer in layers for container in _containers_of(layer)]
        self._contents = list(chain.from_iterable(self._containers))
        self._buffers = seq.cache, seq.cache.generation
        return out

    def _record(self, x: Array, seq: CachedStep) -> Array:
        recording = Recording(self._model, x, seq)
        self._recordings[x.shape] = recording
        return copied(recording.out)

    def _verify(self, recording: Recording) -> None:
        """A layer that declares `replayable` wrongly would otherwise give wrong text without an error."""
        expected = self._model.decoder_forward(recording.x, recording.seq, False)
        if not np.allclose(recording.out, expected, 1e-5, 1e-6, equal_nan=True):
            raise RuntimeError(
                f"replaying this {type(self._model).__name__} gives another result than running it. A layer that sets "
                "replayable = True must add with fastseq.add, and put any other NumPy code inside fastseq.each_step"
            )
        _verified.add(self._classes)


def _can_replay(layer: object) -> bool:
    """A weight of another float type would be converted once, and the copy would then go stale."""
    return declares(layer, "replayable") and all(param.dtype == np.float32 for param in own_lists(layer)[0])


def _containers_of(layer: object) -> list[Iterable[object]]:
    """Live views of its attributes, of the lists and dicts among them, and of its own weights."""
    values = attributes(layer).values()
    lists = [value for value in values if isinstance(value, list)]
    dicts = [value.values() for value in values if isinstance(value, dict)]
    return [values, *lists, *dicts, getattr(layer, "_own_params", ())]
