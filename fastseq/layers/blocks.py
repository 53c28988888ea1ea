"""The usual Transformer blocks, and stacks of them. Any layer may replace any of their children."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastseq import checks
from fastseq.backends.contract import Activation, Array
from fastseq.layers.declarations import fuses, keywords_of
from fastseq.layers.fresh import Fresh
from fastseq.layers.over_time import CrossAttention
from fastseq.layers.residual import ResidualLayer
from fastseq.layers.reuse import refuse_repeats
from fastseq.layers.sequences import Sequences, pack_batch, pack_batch_and_memory
from fastseq.layers.sequential import BlockStack, Stack
from fastseq.layers.tree import AnyLayer, layers_in


class Block(ResidualLayer):
    def _hold(self, norms: Sequence[AnyLayer | None], **layers: AnyLayer) -> None:
        if not isinstance(norms, list | tuple) or len(norms) != len(layers):
            wanted = f"{len(layers)} LayerNorms or other layers"
            raise ValueError(f"norms must be a list of {wanted}, one for each of {', '.join(layers)}")
        for i, (name, layer) in enumerate(layers.items()):
            checks.layer(name, layer)
            if norms[i] is not None:
                checks.layer(f"norms[{i}]", norms[i])
        refuse_repeats([*layers.values(), *norms])
        vars(self).update(layers)
        self.norms: list[Any] = list(norms)
        self.train_flg = True  # which also sets it in the children

    @classmethod
    def create(
        cls,
        d_model: int,
        n_heads: int,
        d_ff: int,
        *,
        dropout: float = 0.1,
        attention_dropout: float = 0.0,
        activation: Activation = "relu",
        pre_norm: bool = False,
        causal: bool | None = None,
        dtype: DTypeLike = np.float32,
    ) -> Self:
        """A block with fresh weights. By default, only a `DecoderBlock` is causal."""
        is_decoder = issubclass(cls, DecoderBlock)
        fresh = Fresh(d_model, dtype=dtype)
        layers: list[Any] = [fresh.attention(n_heads, is_decoder if causal is None else causal, attention_dropout)]
        if is_decoder:
            layers.append(fresh.attention(n_heads, False, attention_dropout))
        layers.append(fresh.feed_forward(d_ff, activation))
        kind: Any = cls
        return kind(*layers, [fresh.norm() for _ in layers], dropout, pre_norm)


class EncoderBlock(Block):
    """Self-attention and then a feed-forward layer, each as norm(x + dropout(layer(x))).

    With `pre_norm`, each is x + dropout(layer(norm(x))) instead. Dropout acts while `train_flg` is set.
    """

    uses_cache = True
    replayable = True
    fuses = frozenset({"first_tokens"})
    _child_order = "attention", "norms.0", "feed_forward", "norms.1"  # the order of `params`, and of older weight files
    attention: Any
    feed_forward: Any

    def __init__(
        self,
        attention: AnyLayer,
        feed_forward: AnyLayer,
        norms: Sequence[AnyLayer | None],
        dropout: float = 0.0,
        pre_norm: bool = False,
        *,
        seed: int | None = None,
    ) -> None:
        super().__init__(dropout, pre_norm, seed)
        self._hold(norms, attention=attention, feed_forward=feed_forward)

    def forward(
        self, xs: ArrayLike, lengths: ArrayLike | None = None, *, seq: Sequences | None = None, needs_dx: bool = True
    ) -> Array:
        """(N, T, D) -> (N, T, D), or with `seq` (R, D) -> (R, D). Padding costs no work, and gives zeros."""
        attention_norm, feed_forward_norm = self.norms
        refuse_repeats([self.attention, self.feed_forward, *self.norms])
        x, packing = pack_batch(xs, lengths, seq)
        self.save_for_backward(None)
        x, attention = self.residual(self.attention, attention_norm, x, packing.seq)
        x, feed_forward = self.residual(self.feed_forward, feed_forward_norm, x, packing.seq)
        self.save_for_backward((attention, feed_forward, packing, needs_dx))
        return packing.unpack(x)

    def backward(self, dout: ArrayLike) -> Any:
        attention, feed_forward, packing, needs_dx = self.saved_for_backward()
        dx = packing.pack_gradient(dout)
        dx = self.residual_backward(feed_forward, dx)
        dx = self.residual_backward(attention, dx)
        return packing.unpack_gradient(dx if needs_dx else None)

    def first_tokens(self, xs: Array) -> Array:
        """(N, T, D) -> (N, D), the same as `forward(xs)[:, 0]` without dropout. Only that token needs a query."""
        attention = self.attention
        # Only attention, linear and feed-forward layers fuse "remake", and of those only attention mixes tokens.
        layers = layers_in(attention, self.feed_forward)
        is_plain = all(fuses(layer, "remake") and fuses(layer, "memory") == (layer is attention) for layer in layers)
        if not (is_plain and self.pre_norm and all(fuses(norm, "residual") for norm in self.norms)) or attention.causal:
            return self.forward(xs)[:, 0]
        normed = self.norms[0].forward(xs)
        first = xs[:, 0] + attention.forward(normed[:, :1], normed)[:, 0]
        return self.residual(self.feed_forward, self.norms[1], first, None)[0]


class DecoderBlock(Block):
    """An `EncoderBlock` with attention to `memory` between its two layers. Its own attention is usually causal."""

    _child_order = "attention", "norms.0", "cross_attention", "norms.1", "feed_forward", "norms.2"
    attention: Any
    cross_attention: Any
    feed_forward: Any

    def __init__(
        self,
        attention: AnyLayer,
        cross_attention: AnyLayer,
        feed_forward: AnyLayer,
        norms: Sequence[AnyLayer | None],
        dropout: float = 0.0,
        pre_norm: bool = False,
        *,
        seed: int | None = None,
    ) -> None:
        super().__init__(dropout, pre_norm, seed)
        self._hold(norms, attention=attention, cross_attention=cross_attention, feed_forward=feed_forward)

    @property
    def uses_cache(self) -> bool:  # type: ignore[override]
        return "seq" in keywords_of(self.cross_attention)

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
        """xs (N, T, D) and memory (N, S, D) -> (N, T, D). With `seq`, xs is (R, D) and the memory is `seq.memory`."""
        attention_norm, cross_attention_norm, feed_forward_norm = self.norms
        refuse_repeats([self.attention, self.cross_attention, self.feed_forward, *self.norms])
        to_memory = CrossAttention(self.cross_attention, self.train_flg)
        x, packing = pack_batch_and_memory(xs, memory, lengths, memory_lengths, seq)
        self.save_for_backward(None)
        x, attention = self.residual(self.attention, attention_norm, x, packing.seq)
        x, cross_attention = self.residual(to_memory, cross_attention_norm, x, packing.seq)
        x, feed_forward = self.residual(self.feed_forward, feed_forward_norm, x, packing.seq)
        self.save_for_backward((attention, cross_attention, feed_forward, packing, needs_dx))
        return packing.unpack(x)

    def backward(self, dout: ArrayLike) -> Any:
        """-> dxs and dmemory. After a forward with `seq`, only dx: `seq.memory` has gathered its own gradient."""
        attention, cross_attention, feed_forward, packing, needs_dx = self.saved_for_backward()
        dx = packing.pack_gradient(dout)
        dx = self.residual_backward(feed_forward, dx)
        dx = self.residual_backward(cross_attention, dx)
        dx = self.residual_backward(attention, dx)
        return packing.unpack_gradient(dx if needs_dx else None)


class TransformerStack(BlockStack):
    _block_class: ClassVar[type[Block]]

    def __init__(self, blocks: Sequence[AnyLayer], final_norm: AnyLayer | None = None) -> None:
        super().__init__(blocks, final_norm)
        self.train_flg = True  # which also sets it in the blocks

    @classmethod
    def create(cls, n_layers: int, d_model: int, n_heads: int, d_ff: int, **options: Any) -> Self:
        """`n_layers` fresh blocks, given the options of their `create`. Pre-norm ones get a final norm."""
        count = checks.whole_number("n_layers", n_layers, 1)
        blocks = [cls._block_class.create(d_model, n_heads, d_ff, **options) for _ in range(count)]
        fresh = Fresh(d_model, dtype=options.get("dtype", np.float32))
        return cls(blocks, fresh.norm() if blocks[0].pre_norm else None)


class EncoderStack(TransformerStack, Stack):
    """A `Stack` that can `create` its `EncoderBlock`s."""

    _block_class = EncoderBlock


class DecoderStack(TransformerStack):
    """A stack of `DecoderBlock`s, or of any other layers. Its forward also takes the memory."""

    uses_cache = True
    _block_class = DecoderBlock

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
        """The arguments are those of `DecoderBlock.forward`."""
        x, packing = pack_batch_and_memory(xs, memory, lengths, memory_lengths, seq)
        return self._forward_packed(x, packing, needs_dx)
