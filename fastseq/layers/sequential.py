"""Layers one after another: `Sequential`, and the stacks of a Transformer's blocks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import is_array
from fastseq.layers.base import Layer, needs_backward
from fastseq.layers.declarations import can_use_cache, fuses
from fastseq.layers.helpers import Like, copied
from fastseq.layers.modes import SharedTrainFlag, no_backward, saves_for_backward
from fastseq.layers.recompute import Recompute
from fastseq.layers.reuse import refuse_repeats
from fastseq.layers.sequences import Packing, Sequences, pack_batch
from fastseq.layers.tree import AnyLayer


class InTurnPass(NamedTuple):
    layers: Sequence[AnyLayer]  # those that backward has to reach
    out: Like | None
    needs_dx: bool


class InTurn(Layer):
    """The loop that `Sequential` and the stacks share."""

    train_flg: Any = SharedTrainFlag()
    _gathers_weights = True

    def _forward_in_turn(
        self, layers: Sequence[AnyLayer], x: Any, seq: Sequences | None, needs_dx: bool
    ) -> tuple[Any, InTurnPass]:
        self.save_for_backward(None)
        given = x
        first = 0  # the lowest layer that backward has to reach
        goes_through = needs_dx or (seq is not None and seq.memory is not None and seq.memory.needs_gradient)
        if saves_for_backward():
            if not goes_through:
                first = next((i for i, layer in enumerate(layers) if needs_backward(layer)), len(layers))
            refuse_repeats(layers[first:])
        if first:
            with no_backward():
                for layer in layers[:first]:
                    x = self.call(layer, x, seq=seq, needs_dx=False)
        for i, layer in enumerate(layers[first:]):
            x = self.call(layer, x, seq=seq, needs_dx=goes_through or i > 0)
        if x is given and is_array(x):
            x = x.copy() if x.dtype.kind != "f" else copied(x)
        return x, InTurnPass(layers[first:], Like.of(x) if is_array(x) and x.dtype.kind == "f" else None, needs_dx)

    def _backward_in_turn(self, last: InTurnPass, dout: Any) -> Any:
        dx = dout if last.out is None else last.out.checked("dout", dout)
        for layer in reversed(last.layers):
            if dx is None:
                raise TypeError(f"{type(layer).__name__} got no gradient: the backward above it returned None")
            dx = layer.backward(dx)
        if not last.needs_dx:
            return None
        return dout.copy() if dx is dout and is_array(dout) else dx


class Sequential(InTurn):
    """Any layers, one after another. `layers` is their list, which may be edited.

    `train_flg` goes to those whose forward names it. Assigning to it later sets it in every layer inside.
    """

    uses_cache = True
    replayable = True

    def __init__(self, *layers: AnyLayer, train_flg: bool = True) -> None:
        self.train_flg = train_flg
        for i, layer in enumerate(layers):
            checks.layer(f"layers[{i}]", layer)
        self.layers: list[Any] = list(layers)

    def forward(self, x: ArrayLike, *, seq: Sequences | None = None, needs_dx: bool = True) -> Array:
        """Whatever the first layer takes -> whatever the last one gives. With `seq`, x is its packed tokens.

        Without `needs_dx`, and always for ids, backward stops at the lowest layer that trains and gives None.
        """
        takes_ids = bool(self.layers) and getattr(self.layers[0], "takes_ids", False)
        out, last = self._forward_in_turn(self.layers, x, seq, needs_dx and not takes_ids)
        self.save_for_backward(last)
        return out

    def backward(self, dout: Any) -> Any:
        return self._backward_in_turn(self.saved_for_backward(), dout)

    def can_use_cache(self, ragged: bool = False) -> bool:
        """Whether every layer inside is right when it gets only the newest tokens and a `Cache`.

        With `ragged`, the sequences may get different numbers of tokens.
        """
        return can_use_cache([self], ragged)


class BlockStack(InTurn):
    """`blocks` in turn, and then `final_norm` if there is one."""

    recompute = False  # whether each block keeps only its input, and runs again in backward

    def __init__(self, blocks: Sequence[AnyLayer], final_norm: AnyLayer | None = None) -> None:
        self.train_flg = True
        if not isinstance(blocks, list | tuple) or not blocks:
            raise ValueError("blocks must be a list of one or more layers")
        for i, block in enumerate(blocks):
            checks.layer(f"blocks[{i}]", block)
        if final_norm is not None:
            checks.layer("final_norm", final_norm)
        refuse_repeats([*blocks, final_norm])
        self.blocks: list[Any] = list(blocks)
        self.final_norm: Any = final_norm

    def _forward_packed(self, x: Array, packing: Packing, needs_dx: bool) -> Array:
        layers = list(self.blocks)
        if self.recompute and saves_for_backward():
            refuse_repeats(layers)
            layers = [Recompute(block, self.train_flg) for block in layers]
        if self.final_norm is not None:
            layers.append(self.final_norm)
        out, last = self._forward_in_turn(layers, x, packing.seq, needs_dx)
        if packing.was_batch and packing.seq is not None and len(out) != packing.seq.rows:
            raise ValueError(f"a {type(self).__name__} keeps every token, so a layer that pools goes after it")
        self.save_for_backward((last, packing))
        return packing.unpack(out)

    def backward(self, dout: ArrayLike) -> Any:
        """-> dxs, or dxs and dmemory if forward was given the memory as an array"""
        last, packing = self.saved_for_backward()
        return packing.unpack_gradient(self._backward_in_turn(last, packing.pack_gradient(dout)))


class Stack(BlockStack):
    """Any layers as `blocks`, and then `final_norm` if there is one. Padding costs no work.

    Assigning to its `train_flg` sets the flag of every layer inside.
    """

    uses_cache = True
    replayable = True
    fuses = frozenset({"first_tokens"})

    def forward(
        self, xs: ArrayLike, lengths: ArrayLike | None = None, *, seq: Sequences | None = None, needs_dx: bool = True
    ) -> Array:
        """(N, T, D) -> (N, T, D), or with `seq` (R, D) -> (R, D). `needs_dx` is as in `Sequential`."""
        x, packing = pack_batch(xs, lengths, seq)
        return self._forward_packed(x, packing, needs_dx)

    @no_backward()
    def first_tokens(self, xs: Array) -> Array:
        """(N, T, D) -> (N, D), the same as `forward(xs)[:, 0]`. The last block may skip the other tokens."""
        *others, last = self.blocks
        if not (fuses(last, "first_tokens") and (self.final_norm is None or fuses(self.final_norm, "residual"))):
            return self.forward(xs)[:, 0]
        x, packing = pack_batch(xs, None, None)
        x, _ = self._forward_in_turn(others, x, packing.seq, False)
        return self.call(self.final_norm, last.first_tokens(packing.unpack(x)))
