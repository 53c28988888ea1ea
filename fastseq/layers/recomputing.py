"""Trades time for memory: a block keeps only its input, and runs its forward again when backward reaches it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from fastseq.layers.base import Layer
from fastseq.layers.links import Link, Sum
from fastseq.layers.normalization import Stream, StreamGradient
from fastseq.layers.protocol.modes import flagged, no_backward, recomputing, saves_for_backward, set_flags
from fastseq.layers.protocol.parts import all_layers
from fastseq.layers.sequences import Sequences


class Chance:
    """All that decides some layers' dropout masks, as it stands now."""

    def __init__(self, block: Any) -> None:
        self._global_state = np.random.get_state()
        held = [value for layer in all_layers(block) for value in getattr(layer, "__dict__", {}).values()]
        self._states = {own: own.bit_generator.state for own in held if isinstance(own, np.random.Generator)}
        self._older_states = {own: own.get_state() for own in held if isinstance(own, np.random.RandomState)}
        self._flags = [(layer, layer.train_flg) for layer in flagged(block)]

    def restore(self) -> None:
        np.random.set_state(self._global_state)
        for generator, state in self._states.items():
            generator.bit_generator.state = state
        for older, older_state in self._older_states.items():
            older.set_state(older_state)
        for layer, flag in self._flags:
            set_flags([layer], flag)


class Recomputed(Link):
    """The `links` of one block."""

    def __init__(self, block: Any, links: list[Link]) -> None:
        self.parts = tuple(part for link in links for part in link.parts)
        self._block = block
        self._links = links

    def _through(self, last_sum: Sum) -> Any:
        stream = Stream(self._x)
        for i, link in enumerate(self._links):
            stream = link.forward(stream, self._seq, self._needs_dx or i > 0)
        return last_sum.forward(stream)

    def forward(self, stream: Stream, seq: Sequences | None, needs_dx: bool) -> Stream:
        if not saves_for_backward() or (seq is not None and seq.cache is not None):
            for link in self._links:
                stream = link.forward(stream, seq, True)
            return stream
        for layer in all_layers(self._block):
            if hasattr(layer, "reset_state") and getattr(layer, "stateful", getattr(layer, "mem_len", True)):
                raise ValueError(f"a block cannot be recomputed while its {type(layer).__name__} carries a state")
        self._sum = Sum()
        self._x = self._sum.forward(stream)
        self._seq = seq
        self._needs_dx = needs_dx
        self._chance = Chance(self._block)
        with no_backward():
            out = self._through(Sum())
        self._last_row = out[-1:].copy()
        return Stream(out)

    @contextmanager
    def _as_it_was(self) -> Iterator[None]:
        now = Chance(self._block)
        self._chance.restore()
        token = recomputing.set(True)
        try:
            yield
        finally:
            recomputing.reset(token)
            now.restore()
            for layer in all_layers(self._block):
                if isinstance(layer, Layer):
                    layer._forget()
            self._links = []  # which hold arrays too

    def backward(self, gradient: StreamGradient) -> StreamGradient:
        if not saves_for_backward():
            raise RuntimeError("backward has to run forward again, which it cannot do inside no_backward()")
        with self._as_it_was():
            last_sum = Sum()
            again = self._through(last_sum)
            if isinstance(again, np.ndarray) and not np.allclose(again[-1:], self._last_row, 1e-3, 1e-3, True):
                raise RuntimeError(f"a {type(self._block).__name__} gave another result when it was recomputed")
            gradient = last_sum.backward(gradient.dx)
            for link in reversed(self._links):
                gradient = link.backward(gradient)
        return self._sum.backward(gradient.dx)
