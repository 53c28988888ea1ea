"""Runs layers one after another. `Sequential`, `Residual`, the blocks and the stacks differ only in their links."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import is_array
from fastseq.layers.base import Layer, Like
from fastseq.layers.links import Link, Plain, Sum, with_activations_fused
from fastseq.layers.normalization import Stream, StreamGradient
from fastseq.layers.protocol.calling import can_use_cache, fusable, is_stock, keywords_of
from fastseq.layers.protocol.modes import no_backward, saves_for_backward, set_training
from fastseq.layers.protocol.parts import all_layers, is_ours
from fastseq.layers.protocol.weights import trains
from fastseq.layers.replaying import CachedLinks
from fastseq.layers.sequences import Sequences, checked_seq


class PassedDown:
    """A `train_flg` that, when it is assigned, is set in every part too."""

    def __set__(self, layer: Layer, flag: bool) -> None:
        vars(layer)["train_flg"] = flag
        set_training(layer, flag)


class PartList(list[Any]):
    """A list of parts that can also be joined to a tuple, which `blocks` and `norms` were in the first release."""

    def __add__(self, other: Iterable[Any]) -> "PartList":
        return PartList([*self, *other])

    def __radd__(self, other: Iterable[Any]) -> "PartList":
        return PartList([*other, *self])

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return PartList(found) if isinstance(index, slice) else found


class ChainPass(NamedTuple):
    links: list[Link]
    skipped: int  # how many of the first ones backward does not reach
    needs_dx: bool
    last_sum: Sum
    out: Like | None
    on_rows: bool
    layout: Any  # how the subclass packed the caller's arrays, if it did


class Chain(Layer):
    uses_cache = True
    train_flg: Any = PassedDown()
    _passes_flag_down = True

    def _links(self, on_rows: bool) -> list[Link]:
        """Made anew for each pass, so a part that has been swapped is never missed."""
        raise NotImplementedError

    def _links_of(self, layers: Iterable[Any], on_rows: bool) -> list[Link]:
        """On rows, those of a stock block are taken as this chain's own, so that the fusion reaches across."""
        links: list[Link] = []
        for layer in layers:
            if on_rows and is_stock(layer, Chain):
                links += layer._links(on_rows)
            else:
                links.append(Plain(layer, self.train_flg))
        return with_activations_fused(links)

    def _check_parts(self) -> None:
        _refuse_repeats(_parts_of(self._links(True)))

    def _run(self, x: Any, seq: Sequences | None, needs_dx: bool, on_rows: bool, layout: Any = None) -> Any:
        if seq is not None and checked_seq(seq).cache is not None:
            return self._run_from_cache(x, seq)
        links = self._links(on_rows)
        self._keep(None)  # which also frees the last pass's arrays for reuse
        saving = saves_for_backward()
        if seq is not None and seq.memory is not None:
            needs_dx = needs_dx or seq.memory.needs_gradient
        skipped = 0 if needs_dx or not saving else _frozen_start(links)
        if saving:
            _refuse_repeats(_parts_of(links[skipped:]))

        stream = Stream(x)
        if skipped:
            with no_backward():
                for link in links[:skipped]:
                    stream = link.forward(stream, seq, False)
        for i, link in enumerate(links[skipped:]):
            stream = link.forward(stream, seq, needs_dx or i > 0)
        last_sum = Sum()
        out = last_sum.forward(stream)
        if out is x and is_array(x):
            out = out.copy()
        if saving:
            like = Like.of(out) if is_array(out) and out.dtype.kind == "f" else None
            self._keep(ChainPass(links, skipped, needs_dx, last_sum, like, on_rows, layout), _parts_of(links))
        return out

    def _run_from_cache(self, x: Any, seq: Sequences) -> Any:
        """There is no backward."""
        assert seq.cache is not None
        kept = seq.cache._links
        if self not in kept:
            kept[self] = CachedLinks(self._links(True))
        self._keep(None)
        return kept[self].run(x, seq)

    def _last_pass(self) -> ChainPass:
        last: ChainPass = self._recall()
        self._recall(parts_now=_parts_of(self._links(last.on_rows)))
        if any(map(trains, _parts_of(last.links[: last.skipped]))):
            raise RuntimeError(f"{type(self).__name__}.backward needs forward again, since weights have been unfrozen")
        return last

    def _run_backward(self, last: ChainPass, dout: Any) -> Any:
        dout = dout if last.out is None else last.out.checked("dout", dout)
        gradient: StreamGradient = last.last_sum.backward(dout)
        for link in reversed(last.links[last.skipped :]):
            if gradient.dx is None:
                raise TypeError(f"{type(link.parts[-1]).__name__} got no gradient: a backward above it returned None")
            gradient = link.backward(gradient)
        if not last.needs_dx:
            return None
        return dout.copy() if gradient.dx is dout and is_array(dout) else gradient.dx


def _parts_of(links: Sequence[Link]) -> list[Any]:
    return [part for link in links for part in link.parts]


def _frozen_start(links: list[Link]) -> int:
    """How many links lie below the lowest one that trains."""
    return next((i for i, link in enumerate(links) if any(map(trains, link.parts))), len(links))


def _refuse_repeats(parts: list[Any]) -> None:
    if len(set(map(id, parts))) < len(parts):
        twice = next(part for i, part in enumerate(parts) if any(part is other for other in parts[:i]))
        raise ValueError(
            f"one {type(twice).__name__} is given twice, but can remember only one forward; "
            "give each use a Reuse, or make two"
        )


class Sequential(Chain):
    """Any layers, one after another. `layers` is their list, which may be edited.

    `train_flg` goes to those whose forward names it. Assigning to it later sets it in every part.
    """

    def __init__(self, *layers: Any, train_flg: bool = True) -> None:
        super().__init__()
        vars(self)["train_flg"] = train_flg
        for i, layer in enumerate(layers):
            checks.layer(f"layers[{i}]", layer)
        self.layers = list(layers)

    def _links(self, on_rows: bool) -> list[Link]:
        return self._links_of(self.layers, on_rows)

    @fusable
    def forward(self, x: ArrayLike, *, seq: Sequences | None = None, needs_dx: bool = True) -> Array:
        """Whatever the first layer takes -> whatever the last one gives. With `seq`, x is its rows.

        Unless it `needs_dx`, as it never does for ids, backward stops at the lowest layer that trains, and gives None.
        """
        takes_ids = bool(self.layers) and getattr(self.layers[0], "_takes_ids", False)
        return self._run(x, seq, needs_dx and not takes_ids, on_rows=seq is not None)

    @fusable
    def backward(self, dout: Any) -> Any:
        return self._run_backward(self._last_pass(), dout)

    def can_use_cache(self, ragged: bool = False) -> bool:
        """Whether every part, at any depth, is right when it is given only the newest steps and a `Cache`.

        If `ragged`, the sequences differ in length, which only our own layers with no state are known to allow.
        """
        if not ragged:
            return can_use_cache(self)
        with_seq = [layer for layer in all_layers(self) if hasattr(layer, "forward")]
        with_seq = [layer for layer in with_seq if "seq" in keywords_of(layer)]
        return all(is_ours(layer) and not hasattr(layer, "reset_state") for layer in with_seq) and can_use_cache(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.layers))})"
