"""Residual connections around any layer, and stacks of any blocks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.layers.chain import Chain, PartList
from fastseq.layers.dropout import DropoutLayer
from fastseq.layers.links import Branch, Link, PostNorm, PreNorm
from fastseq.layers.normalization import Normalization
from fastseq.layers.protocol.calling import fusable
from fastseq.layers.recomputing import Recomputed
from fastseq.layers.sequences import Memory, Sequences, only_one_layout, steps_or_rows


class Layout(NamedTuple):
    """How a chain packed a caller's padded batch."""

    seq: Sequences
    memory: Memory | None = None


class FeatureChain(Chain):
    """A chain over float rows (R, D), which can also pack a batch (N, T, D) itself."""

    def _norm_weights(self) -> list[Array]:
        """The gamma of each stock norm. They give the width and the float type."""
        parts = [part for link in self._links(True) for part in link.parts]
        return [part._weights()[0] for part in parts if isinstance(part, Normalization)]

    def _check_parts(self) -> None:
        super()._check_parts()
        gammas = self._norm_weights()
        for gamma in gammas:
            if gamma.shape != gammas[0].shape and self._has_one_width():
                raise ValueError(f"a norm of {len(gamma)} does not have the width {len(gammas[0])} of the first one")
            checks.same_device("a norm", gamma, gammas[0])

    def _has_one_width(self) -> bool:
        return all(isinstance(link, PreNorm | PostNorm) for link in self._links(True)[:-1])

    def _batch(self, name: str, xs: ArrayLike) -> Array:
        """The caller's (N, T, D), checked against the first link if that is a residual one."""
        first = self._links(True)[0]
        if isinstance(first, PreNorm | PostNorm) and isinstance(first.parts[-1], Normalization):
            gamma = first.parts[-1]._weights()[0]
            return steps_or_rows(name, xs, None, len(gamma), gamma)
        return steps_or_rows(name, xs, None, "D", None)

    def _backward_unpacked(self, dout: ArrayLike) -> Any:
        last = self._last_pass()
        layout: Layout | None = last.layout
        if layout is None or last.out is None:
            return self._run_backward(last, dout)
        dout = checks.floats("dout", dout, (*layout.seq.shape, last.out.shape[1]), last.out.sample)
        if layout.memory is not None:
            layout.memory.clear_gradient()  # of whatever a backward that failed had left
        dx = self._run_backward(last, layout.seq.pack(dout))
        dxs = None if dx is None else layout.seq.unpack(dx)
        if layout.memory is None:
            return dxs
        return dxs, layout.memory.seq.unpack(layout.memory.take_gradient())


class EncoderChain(FeatureChain):
    @fusable
    def forward(
        self, xs: ArrayLike, lengths: ArrayLike | None = None, *, seq: Sequences | None = None, needs_dx: bool = True
    ) -> Array:
        """(N, T, D) -> (N, T, D). Past its length, a sequence costs no work, has no effect and gives zeros.

        Rows (R, D) give rows. They need their `seq` if a part mixes steps. `needs_dx` is as in `Sequential`.
        """
        only_one_layout(seq, lengths=lengths)
        if seq is not None:
            return self._run(steps_or_rows("xs", xs, seq, "D", None), seq, needs_dx, on_rows=True)
        if lengths is None and checks.array("xs", xs).ndim == 2:
            return self._run(checks.floats("xs", xs), None, needs_dx, on_rows=True)
        xs = self._batch("xs", xs)
        seq = Sequences.of(xs, lengths)
        out = self._run(seq.pack(xs), seq, needs_dx, True, Layout(seq))
        if len(out) != seq.rows:
            raise ValueError(f"a {type(self).__name__} keeps a row for each step, so a layer that pools goes after it")
        return seq.unpack(out)

    @fusable
    def backward(self, dout: ArrayLike) -> Array:
        return self._backward_unpacked(dout)


class DecoderChain(FeatureChain):
    @fusable
    def forward(
        self,
        xs: ArrayLike,
        memory: ArrayLike | None = None,
        lengths: ArrayLike | None = None,
        memory_lengths: ArrayLike | None = None,
        *,
        seq: Sequences | None = None,
        needs_dx: bool = True,
    ) -> Array:
        """xs (N, T, D) and memory (N, S, D) -> (N, T, D). Padding costs no work, has no effect and gives zeros.

        With `seq`, xs is its rows, and the memory is `seq.memory`.
        """
        only_one_layout(seq, memory=memory, lengths=lengths, memory_lengths=memory_lengths)
        if seq is not None:
            return self._run(steps_or_rows("xs", xs, seq, "D", None), seq, needs_dx, on_rows=True)
        xs = self._batch("xs", xs)
        states = checks.floats("memory", memory, (len(xs), "S", xs.shape[2]), xs)
        keys = Sequences._of_batch(states, memory_lengths, "memory_lengths")
        seq = Sequences.of(xs, lengths)
        seq.memory = Memory(keys.pack(states), keys)
        return seq.unpack(self._run(seq.pack(xs), seq, needs_dx, True, Layout(seq, seq.memory)))

    @fusable
    def backward(self, dout: ArrayLike) -> Any:
        """-> dxs and dmemory. After a forward with `seq`, only dx: `seq.memory` has gathered its own gradient."""
        return self._backward_unpacked(dout)


class BranchingChain(FeatureChain, DropoutLayer):
    """Residual branches, whose results this layer's dropout falls on."""

    def __init__(self, dropout: float, pre_norm: bool, seed: int | None) -> None:
        DropoutLayer.__init__(self, "dropout", dropout, seed)
        self.pre_norm = checks.flag("pre_norm", pre_norm)

    def _branches(self) -> list[Branch]:
        raise NotImplementedError

    def _links(self, on_rows: bool) -> list[Link]:
        return list(map(PreNorm if self.pre_norm else PostNorm, self._branches()))


class Residual(BranchingChain, EncoderChain):
    """x + dropout(layer(norm(x))), or without `pre_norm` norm(x + dropout(layer(x))). The norm may be None."""

    def __init__(
        self, layer: Any, norm: Any = None, dropout: float = 0.0, pre_norm: bool = True, *, seed: int | None = None
    ) -> None:
        super().__init__(dropout, pre_norm, seed)
        checks.layer("layer", layer)
        if norm is not None:
            checks.layer("norm", norm)
        self.layer = layer
        self.norm = norm
        self._check_parts()

    def _branches(self) -> list[Branch]:
        return [Branch(self.layer, self.norm, self)]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.layer}, {self.norm}, pre_norm={self.pre_norm})"


class BlockChain(FeatureChain):
    """Blocks in turn, and then `final_norm` if there is one."""

    recompute = False  # whether each block keeps only its input, and runs again in backward

    def __init__(self, blocks: Sequence[Any], final_norm: Any = None) -> None:
        super().__init__()
        self.train_flg = True
        if not isinstance(blocks, list | tuple) or not blocks:
            raise ValueError("blocks must be a list of one or more layers")
        for i, block in enumerate(blocks):
            checks.layer(f"blocks[{i}]", block)
        if final_norm is not None:
            checks.layer("final_norm", final_norm)
        self.blocks = PartList(blocks)
        self.final_norm = final_norm
        self._check_parts()

    def _links(self, on_rows: bool) -> list[Link]:
        last = [] if self.final_norm is None else [self.final_norm]
        if not self.recompute:
            return self._links_of([*self.blocks, *last], on_rows)
        return [*(Recomputed(x, self._links_of([x], on_rows)) for x in self.blocks), *self._links_of(last, on_rows)]

    def __repr__(self) -> str:
        described = [repr(block) for block in self.blocks]
        listed = f"{len(described)} x {described[0]}" if len(set(described)) == 1 else ", ".join(described)
        return f"{type(self).__name__}({listed})"


class Stack(BlockChain, EncoderChain):
    """Any layers as `blocks`, and then `final_norm` if there is one. Padding costs no work.

    Assigning to its `train_flg` sets that in every part.
    """
