"""One layer in several places of one pass, with its gradients summed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.layers.base import Layer, copied
from fastseq.layers.over_time import for_rows
from fastseq.layers.protocol import clock
from fastseq.layers.protocol.calling import run
from fastseq.layers.protocol.modes import is_recomputing, saves_for_backward
from fastseq.layers.protocol.parts import all_layers, parts_of
from fastseq.layers.sequences import Sequences
from fastseq.optim.frozen import is_frozen

# Attributes that all uses have in common.
COMMON = {"params", "grads", "_own_params", "_own_grads", "_frozen_grads", "_given_lists", "_vetted", "_uses"}


class Uses:
    """What the uses of one layer tell one another. It is kept on that layer."""

    def __init__(self) -> None:
        self.last_run: clock.PartRun | None = None  # of the layer, through any use
        self.written_at = 0
        self.summed: set[int] = set()  # the uses whose gradients are in `grads`, by when their forward began

    def __reduce__(self) -> Any:
        return Uses, ()


class Remembered(NamedTuple):
    """One layer's attributes, as a forward left them."""

    layer: Any
    attributes: dict[str, Any]

    @classmethod
    def of(cls, layer: Any) -> "Remembered":
        others = COMMON | {name.partition(".")[0] for name in parts_of(layer)}
        return cls(layer, {name: value for name, value in vars(layer).items() if name not in others})


class UsePass(NamedTuple):
    called: Any  # the layer, or a wrapper that gives it (N, T, D)
    memories: list[Remembered]


@contextmanager
def _recalled(memories: list[Remembered]) -> Iterator[None]:
    latest = [Remembered.of(memory.layer) for memory in memories]
    for memory in memories:
        vars(memory.layer).update(memory.attributes)
    try:
        yield
    finally:
        for memory in latest:
            vars(memory.layer).update(memory.attributes)


class Reuse(Layer):
    """One use of a `layer` that stands in several places, each of which has a `Reuse` of its own.

    It remembers its own forward. The first of a pass's backwards overwrites the layer's grads, and the others add.
    The layer must keep what it needs in new arrays or attributes, as the book's do, and not write over its old ones.
    """

    uses_cache = True  # as far as the layer does
    _began_at = 0

    def __init__(self, layer: Any) -> None:
        super().__init__()
        checks.layer("layer", layer)
        self.layer = layer

    def _shared(self) -> Uses:
        return vars(self.layer).setdefault("_uses", Uses())

    def forward(self, x: Any, *, train_flg: bool = True, seq: Sequences | None = None, needs_dx: bool = True) -> Any:
        """x -> what the layer gives for it"""
        called = self.layer if seq is None else for_rows(self.layer, train_flg)
        out = run(called, x, seq, train_flg, needs_dx)
        (self._shared().last_run,) = clock.runs_of([self.layer])
        remembered = all_layers(self.layer) if saves_for_backward() else []
        self._keep(UsePass(called, [Remembered.of(layer) for layer in remembered]))
        if not is_recomputing():
            self._began_at = self.ran_at
        return out

    def backward(self, dout: Any) -> Any:
        last: UsePass = self._recall()
        if last.memories[0].layer is not self.layer:
            self._refuse_stale("backward", self.layer)
        uses = self._shared()
        if uses.last_run and clock.ran_again(uses.last_run) and getattr(self.layer, "_saved", True) is not None:
            name = type(self.layer).__name__
            raise RuntimeError(f"this {name} has also run outside a Reuse; each of its uses needs one")
        if uses.written_at < self._began_at or self._began_at in uses.summed:
            uses.summed.clear()
        earlier = [copied(grad) for grad in self._trained_grads()] if uses.summed else []
        with _recalled(last.memories):
            dx = last.called.backward(dout)
        if isinstance(self.layer, Layer):
            self.layer._saved = None  # which was some use's, and so no direct call's
        for grad, before in zip(self._trained_grads(), earlier, strict=False):
            grad += before
        uses.summed.add(self._began_at)
        uses.written_at = clock.tick()
        return dx

    def _trained_grads(self) -> list[Array]:
        return list({id(grad): grad for grad in self.layer.grads if not is_frozen(grad)}.values())

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.layer})"
