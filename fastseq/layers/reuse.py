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
from fastseq.layers.protocol.weight_lists import own_list
from fastseq.layers.sequences import Sequences
from fastseq.optim.frozen import is_frozen

# Attributes that all uses have in common.
COMMON = {"params", "grads", "_own_params", "_own_grads", "_frozen_grads", "_given_lists", "_vetted", "_uses"}


class Uses:
    """What the uses of one layer tell one another. It is kept on that layer, and on each layer inside it."""

    def __init__(self) -> None:
        self._last_run: clock.PartRun | None = None  # through any use
        self._written_at = 0
        self._dropped_at = 0  # when the sum of the pass before was last written
        self._summed: set[int] = set()  # the uses whose gradients are in `grads`, by the time of their forward

    @classmethod
    def of(cls, layer: Any) -> "Uses":
        return vars(layer).setdefault("_uses", cls())

    def note_forward(self, layer: Any) -> None:
        (self._last_run,) = clock.runs_of([layer])

    def check(self, layer: Any, began_at: int) -> None:
        (now,) = clock.runs_of([layer])
        last = self._last_run or now
        name = type(layer).__name__
        if (now.ran_at != last.ran_at or now.call is not last.call) and getattr(layer, "_saved", True) is not None:
            raise RuntimeError(f"this {name} has also run outside a Reuse; each of its uses needs one")
        if self._dropped_at > began_at:
            raise RuntimeError(f"another pass has overwritten this {name}'s grads; make all forwards before a backward")

    def begin_backward(self, began_at: int) -> bool:
        """-> whether it has to add to what other uses wrote"""
        if self._written_at < began_at:
            self._dropped_at = self._written_at
            self._summed.clear()
        if began_at in self._summed:  # the same pass goes back again
            self._summed.clear()
        adds = bool(self._summed)
        self._summed.add(began_at)
        self._written_at = clock.tick()
        return adds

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
    layer: Any
    called: Any  # that, or a wrapper that gives it (N, T, D)
    memories: list[Remembered]


class Earlier(NamedTuple):
    """What other uses wrote into one of a layer's own grads."""

    layer: Any
    place: int
    grad: Array


@contextmanager
def _recalled(memories: list[Remembered]) -> Iterator[None]:
    """Afterwards each layer has its latest attributes back, but for those that backward has set."""
    latest = [Remembered.of(memory.layer) for memory in memories]
    for memory in memories:
        vars(memory.layer).update(memory.attributes)
    try:
        yield
    finally:
        for memory, newer in zip(memories, latest, strict=True):
            now = vars(memory.layer)
            untouched = [name for name, value in memory.attributes.items() if now.get(name) is value]
            now.update({name: newer.attributes[name] for name in untouched if name in newer.attributes})
            if isinstance(memory.layer, Layer):
                now["_saved"] = None  # which was some use's, and so no direct call's


class Reuse(Layer):
    """One use of a `layer` that stands in several places, each of which has a `Reuse` of its own.

    It remembers its own forward. The first of a pass's backwards overwrites the layer's grads, and the others add.
    The layer must keep what it needs in new arrays or attributes, as the book's do, and not write over its old ones.
    """

    uses_cache = True  # as far as the layer does
    _may_share = True
    _began_at = 0

    def __init__(self, layer: Any) -> None:
        super().__init__()
        checks.layer("layer", layer)
        self.layer = layer

    def _left_to_inner_uses(self) -> list[Any]:
        inner_uses = [layer for layer in all_layers(self.layer) if isinstance(layer, Reuse)]
        return [layer for use in inner_uses for layer in all_layers(use.layer)]

    def _own_layers(self) -> list[Any]:
        others = set(map(id, self._left_to_inner_uses()))
        return [layer for layer in all_layers(self.layer) if id(layer) not in others]

    def forward(self, x: Any, *, train_flg: bool = True, seq: Sequences | None = None, needs_dx: bool = True) -> Any:
        """x -> what the layer gives for it"""
        called = self.layer if seq is None else for_rows(self.layer, train_flg)
        out = run(called, x, seq, train_flg, needs_dx)
        layers = self._own_layers()
        for layer in layers:
            Uses.of(layer).note_forward(layer)
        self._keep(UsePass(self.layer, called, list(map(Remembered.of, layers))) if saves_for_backward() else None)
        if not is_recomputing():
            self._began_at = self.ran_at
        return out

    def backward(self, dout: Any) -> Any:
        last: UsePass = self._recall()
        if last.layer is not self.layer:
            self._refuse_stale("backward", self.layer)
        layers = [memory.layer for memory in last.memories]
        for layer in layers:
            Uses.of(layer).check(layer, self._began_at)
        earlier = self._set_aside([layer for layer in layers if Uses.of(layer).begin_backward(self._began_at)])
        try:
            with _recalled(last.memories):
                return last.called.backward(dout)
        finally:
            for layer, place, grad in earlier:
                written = own_list(layer, "grads")[place]
                written += grad

    def _set_aside(self, layers: list[Any]) -> list[Earlier]:
        """Their grads become zeros. A layer in the book's style also lists those of its parts, so parts come first."""
        seen = {id(grad) for layer in self._left_to_inner_uses() for grad in own_list(layer, "grads") or ()}
        earlier = []
        for layer in reversed(layers):
            for place, grad in enumerate(own_list(layer, "grads") or ()):
                if id(grad) not in seen and not is_frozen(grad):
                    seen.add(id(grad))
                    earlier.append(Earlier(layer, place, copied(grad)))
                    grad.fill(0)
        return earlier

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.layer})"
