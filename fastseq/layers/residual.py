"""The residual chain that Transformer blocks and stacks both are.

A stack runs its blocks' links itself. That lets one pass do a link's dropout, its sum and the norm that comes next,
even where the norm belongs to the next block.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array, DropoutDraw
from fastseq.layers.base import Layer
from fastseq.layers.dropout import DropoutLayer
from fastseq.layers.feed_forward import FeedForward
from fastseq.layers.multi_head_attention import MultiHeadAttention, Scope
from fastseq.layers.normalization import LayerNorm
from fastseq.layers.packing import Packing
from fastseq.layers.relative_attention import RelativeAttention

Branch = MultiHeadAttention | RelativeAttention | FeedForward
PARTS = {"attention", "cross_attention", "feed_forward", "norms", "blocks", "final_norm", "pre_norm"}


class Link(NamedTuple):
    """norm(x + dropout(layer(x))), or x + dropout(layer(norm(x))) in pre-norm."""

    layer: Branch
    norm: LayerNorm
    block: DropoutLayer  # draws the mask
    reads_memory: bool = False

    def branch(self, x: Array, own: Scope, cross: Scope | None, training: bool) -> tuple[Array, DropoutDraw | None]:
        if isinstance(self.layer, FeedForward):
            return self.layer._forward(x), self.block._draw(training)
        scope = cross if self.reads_memory and cross else own
        return self.layer._forward(x, scope, training), self.block._draw(training)

    def branch_backward(self, dbranch: Array | None, dmemories: list[Array]) -> Array:
        assert dbranch is not None
        if isinstance(self.layer, FeedForward):
            return self.layer._backward(dbranch)
        dx, dmemory = self.layer._backward(dbranch)
        if dmemory is not None:
            dmemories.append(dmemory)
        return dx


def check_parts(parts: Iterable[tuple[str, object, type]]) -> None:
    for name, part, kind in parts:
        if not isinstance(part, kind):
            raise TypeError(f"{name} must be a {kind.__name__}, not {type(part).__name__}")
        if any(getattr(type(part), method) is not getattr(kind, method) for method in ("forward", "backward")):
            raise TypeError(f"{name} overrides forward or backward, which would be skipped because parts run fused")


class Chain(Layer):
    pre_norm: bool
    train_flg: bool
    final_norm: LayerNorm | None = None

    def __setattr__(self, name: str, value: object) -> None:
        if name in PARTS and "_links" in vars(self):
            raise AttributeError(f"{name} is fused into this {type(self).__name__}; build a new one from the parts")
        super().__setattr__(name, value)

    def _join(self, links: Sequence[Link]) -> None:
        self._links = list(links)
        parts: list[Layer] = [part for link in links for part in (link.layer, link.norm)]
        parts += [] if self.final_norm is None else [self.final_norm]
        if len(set(map(id, parts))) < len(parts):
            raise ValueError(
                "one layer is given twice, but can remember only one forward; make two on the same weights"
            )
        first = parts[0].params[0]
        for part in parts:
            if {len(part.params[0]), len(part.params[-1])} != {len(first)}:
                raise ValueError(f"{part} does not have the width {len(first)} of {parts[0]}")
            if part.params[0].dtype.type is not first.dtype.type:
                raise TypeError(f"{part} holds {part.params[0].dtype}, but {parts[0]} holds {first.dtype}")
            checks.same_device(str(part), part.params[0], first)
        self.params = [param for part in parts for param in part.params]
        self.grads = [grad for part in parts for grad in part.grads]

    def _forward(self, x: Array, own: Scope, cross: Scope | None, training: bool) -> Array:
        """Over rows (R, D)."""
        branch, draw, self._saved = None, None, None
        for link in self._links:
            if self.pre_norm:
                normed, total = link.norm._forward(x, branch, draw, want_total=branch is not None)
                x = x if total is None else total
                branch, draw = link.branch(normed, own, cross, training)
            else:
                x, _ = link.norm._forward(x, *link.branch(x, own, cross, training))
        if self.final_norm is not None:
            x, _ = self.final_norm._forward(x, branch, draw)
        elif branch is not None:
            x = backend_for(x).add_dropped(x, branch, draw)
        self._saved = own, cross, draw, backend_for(x).empty((0, x.shape[1]), x)
        return x

    def _backward(self, dx: Array) -> tuple[Array, Array | None]:
        """-> dx, dmemory"""
        backend, (_, _, draw, _) = backend_for(dx), self._recall()
        dmemories: list[Array] = []
        if self.final_norm is not None:
            dx, dbranch = self.final_norm._backward(dx)
        else:
            dbranch = dx if draw is None else backend.dropout(dx, draw)
        for link in reversed(self._links):
            if self.pre_norm:
                dx, dbranch = link.norm._backward(link.branch_backward(dbranch, dmemories), dx)
            else:
                dx, dbranch = link.norm._backward(dx)
                backend.add_scaled(dx, link.branch_backward(dbranch, dmemories), 1.0)
        for other in dmemories[1:]:
            backend.add_scaled(dmemories[0], other, 1.0)
        return dx, dmemories[0] if dmemories else None

    def _features(self, name: str, xs: ArrayLike, batch: int | str = "N", steps: str = "T") -> Array:
        W = self._links[0].layer._weights()[0]
        return checks.floats(name, xs, (batch, steps, len(W)), W)

    def _backward_unpacked(self, dout: ArrayLike) -> list[Array]:
        own, cross, _, like = self._recall()
        dx, dmemory = self._backward(
            own.queries.pack(checks.floats("dout", dout, (*own.queries.shape, like.shape[1]), like))
        )
        return [own.queries.unpack(dx), *([] if dmemory is None else [cross.keys.unpack(dmemory)])]


class EncoderChain(Chain):
    def forward(self, xs: ArrayLike, lengths: ArrayLike | None = None) -> Array:
        """(N, T, D) -> (N, T, D). Past its length, a sequence costs no work, has no effect and gives zeros."""
        xs = self._features("xs", xs)
        packing = Packing.of(xs.shape, lengths)
        return packing.unpack(self._forward(packing.pack(xs), Scope(packing, packing), None, self.train_flg))

    def backward(self, dout: ArrayLike) -> Array:
        return self._backward_unpacked(dout)[0]


class DecoderChain(Chain):
    def forward(
        self,
        xs: ArrayLike,
        memory: ArrayLike,
        lengths: ArrayLike | None = None,
        memory_lengths: ArrayLike | None = None,
    ) -> Array:
        """xs (N, T, D) and memory (N, S, D) -> (N, T, D). Padding costs no work, has no effect and gives zeros."""
        xs = self._features("xs", xs)
        memory = self._features("memory", memory, len(xs), "S")
        queries, keys = Packing.of(xs.shape, lengths), Packing.of(memory.shape, memory_lengths, "memory_lengths")
        scopes = Scope(queries, queries), Scope(queries, keys, keys.pack(memory))
        return queries.unpack(self._forward(queries.pack(xs), *scopes, self.train_flg))

    def backward(self, dout: ArrayLike) -> tuple[Array, Array]:
        """-> dxs, dmemory"""
        dxs, dmemory = self._backward_unpacked(dout)
        return dxs, dmemory
