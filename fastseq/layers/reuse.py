"""One layer in several places of one pass, with its gradients summed."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.layers.base import LAST_FORWARD, Layer
from fastseq.layers.declarations import keywords_of
from fastseq.layers.helpers import copied
from fastseq.layers.modes import saves_for_backward
from fastseq.layers.recompute import recomputing
from fastseq.layers.sequences import Sequences
from fastseq.layers.tree import AnyLayer, attributes, layers_in
from fastseq.layers.weight_lists import Weight, own_lists, tick, weights_of
from fastseq.optim.frozen import is_frozen


@dataclass
class GradientSum:
    """Tracks which uses have been summed into a shared layer's `grads`. It is stored in the layer's attributes."""

    uses: set[int] = field(default_factory=set)  # by the time of their forward
    written_at: int = 0
    dropped_at: int = 0  # when the previous pass's sum was last written

    def join(self, layer: object, forward_at: int) -> bool:
        """Record the backward of one use, and return whether it must add to what other uses wrote."""
        name = type(layer).__name__
        if getattr(layer, "_backward_at", 0) > max(self.written_at, forward_at):
            raise RuntimeError(f"this {name} has also run outside a Reuse; each of its uses needs one")
        if self.dropped_at > forward_at:
            raise RuntimeError(f"another pass has overwritten this {name}'s grads; make all forwards before a backward")
        if self.written_at < forward_at:  # a new pass
            self.dropped_at = self.written_at
            self.uses.clear()
        if forward_at in self.uses:  # the same pass goes backward again
            self.uses.clear()
        self.uses.add(forward_at)
        return len(self.uses) > 1

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return GradientSum, ()


class Snapshot(NamedTuple):
    """What one layer remembers of a forward."""

    layer: Any
    attributes: dict[str, Any]
    bookkeeping: dict[str, Any]

    @classmethod
    def of(cls, layer: object) -> "Snapshot":
        own = {name: value for name, value in attributes(layer).items() if name not in ("grads", "_frozen_grads")}
        return cls(layer, own, {name: getattr(layer, name) for name in LAST_FORWARD if isinstance(layer, Layer)})

    def restore(self, skipped: Iterable[str] = ()) -> None:
        attributes(self.layer).update({name: x for name, x in self.attributes.items() if name not in skipped})
        for name, value in self.bookkeeping.items():
            setattr(self.layer, name, value)


@contextmanager
def _restored(snapshots: list[Snapshot]) -> Iterator[None]:
    """Restore the snapshots temporarily. Attributes that backward sets in the meantime keep their new values."""
    latest = [Snapshot.of(snapshot.layer) for snapshot in snapshots]
    for snapshot in snapshots:
        snapshot.restore()
    try:
        yield
    finally:
        for old, new in zip(snapshots, latest, strict=True):
            now = attributes(old.layer)
            new.restore(skipped=[name for name, x in now.items() if x is not old.attributes.get(name, x)])


class Reuse(Layer):
    """One use of a layer that runs several times in a forward pass.

    A layer remembers only its last `forward`. To share it between several places, wrap each use in its own `Reuse`,
    which remembers the `forward` of that use. The first `backward` of a pass overwrites the layer's `grads`, and the
    others add to them.

    ::

        y = layer(x)
        layer.grads = sum(the gradients from each use)

    Parameters
    ----------
    layer : Layer
        The shared layer or model. Its `forward` must save new arrays, as the book's layers do, and must not overwrite
        the ones that it saved before.

    Notes
    -----
    Every use needs a `Reuse`, including the first. Run all the `forward` calls of a pass before its first `backward`,
    because a `forward` after that starts a new pass, whose gradients overwrite the sum.

    A model that shares a block decodes without a KV cache.

    Examples
    --------
    >>> shared = fastseq.MatMul(np.array([[3.0]]))
    >>> twice = fastseq.Sequential(fastseq.Reuse(shared), fastseq.Reuse(shared))
    >>> twice.forward([[1.0]])  # x * w * w
    array([[9.]])
    >>> dx = twice.backward([[1.0]])
    >>> shared.grads[0]  # 2 * x * w
    array([[6.]])
    """

    uses_cache = True  # as far as the layer does
    shares_children = True
    _gathers_weights = True
    _forward_at = 0

    def __init__(self, layer: AnyLayer) -> None:
        checks.layer("layer", layer)
        self.layer: Any = layer

    def forward(
        self,
        x: Any,
        *inputs: Any,
        train_flg: bool = True,
        seq: Sequences | None = None,
        needs_dx: bool = True,
        **options: Any,
    ) -> Any:
        """Run the shared layer's `forward` on the same arguments, and return its result.

        The shapes are those of the shared layer. It gets `train_flg`, `seq` and `needs_dx` only if it takes them.
        """
        if not train_flg and "train_flg" in keywords_of(self.layer):
            options["train_flg"] = False
        out = self.call(self.layer, x, *inputs, seq=seq, needs_dx=needs_dx, **options)
        self._remember()
        return out

    def backward(self, dout: Any = 1, *more: Any) -> Any:
        """Run the shared layer's `backward` for this use, and return its result.

        The gradients of its weights are summed with those from the other uses in this pass.
        """
        return self._backward_by(self.layer.backward, [dout, *more])

    def encode(self, *inputs: Any, **options: Any) -> Array:
        """Run the `encode` method of a shared encoder, such as `Bert`, on the same arguments, and return its result."""
        out = self.layer.encode(*inputs, **options)
        self._remember()
        return out

    def encode_backward(self, dhs: Array) -> None:
        """Run the shared encoder's `encode_backward` for this use, given the gradient `dhs` of its hidden states."""
        self._backward_by(self.layer.encode_backward, [dhs])

    def _own_layers(self) -> list[Any]:
        """Return the layers inside it, except those that belong to an inner `Reuse`."""
        layers = layers_in(self.layer)
        inner = set(map(id, layers_in(*(layer.layer for layer in layers if isinstance(layer, Reuse)))))
        return [layer for layer in layers if id(layer) not in inner]

    def _remember(self) -> None:
        snapshots = None
        if saves_for_backward():
            snapshots = [Snapshot.of(layer) for layer in self._own_layers()]
            for layer, _, bookkeeping in snapshots:
                if bookkeeping:  # this forward is now ours, so a direct backward on the layer raises
                    layer._went_backward = layer._lost_a_forward = True
        self.save_for_backward(snapshots)
        if not recomputing.get():
            self._forward_at = self.ran_at

    def _must_add(self, layer: object) -> bool:
        return attributes(layer).setdefault("_gradient_sum", GradientSum()).join(layer, self._forward_at)

    def _backward_by(self, backward: Callable[..., Any], douts: Iterable[Any], **options: bool) -> Any:
        """Run `backward` on this use's snapshot. A layer that is given `options` accumulates its own gradients."""
        snapshots: list[Snapshot] = self.saved_for_backward()
        if snapshots[0].layer is not self.layer:
            raise RuntimeError("Reuse.backward needs forward just before it, but its layer has since been changed")
        layers = [snapshot.layer for snapshot in snapshots]
        adds = {id(layer): self._must_add(layer) for layer in layers}
        earlier: list[tuple[Weight, Array]] = []
        for weight in () if options else weights_of(self.layer):
            if id(weight.owner) in adds and not is_frozen(weight.grad):
                if adds[id(weight.owner)]:
                    earlier.append((weight, copied(weight.grad)))
                weight.grad.fill(0)  # in case this use does not reach it
        try:
            with _restored(snapshots):
                return backward(*douts, **options)
        finally:
            for weight, grad in earlier:
                written = own_lists(weight.owner)[1][weight.position]
                written += grad
            for layer in layers:
                attributes(layer).get("_gradient_sum", GradientSum()).written_at = tick()


def refuse_repeats(layers: Iterable[AnyLayer | None]) -> None:
    """Raise if a layer is given more than once, unless each use is in its own `Reuse`."""
    layers = [layer for layer in layers if layer is not None]
    seen = {id(layer.layer) for layer in layers if type(layer) is Reuse}
    for layer in layers:
        if id(layer) in seen:
            raise ValueError(
                f"one {type(layer).__name__} is given twice, but a layer remembers only one forward; "
                "give each use its own Reuse, or make two"
            )
        seen.add(id(layer))
