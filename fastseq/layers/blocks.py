"""Transformer blocks, and stacks of them."""

from collections.abc import Sequence
from typing import Any, Generic, Self, TypeVar

from fastseq import checks
from fastseq.backends.contract import Activation
from fastseq.layers.dropout import DropoutLayer
from fastseq.layers.feed_forward import FeedForward
from fastseq.layers.fresh import Fresh
from fastseq.layers.multi_head_attention import MultiHeadAttention
from fastseq.layers.normalization import LayerNorm
from fastseq.layers.relative_attention import RelativeAttention
from fastseq.layers.residual import Branch, Chain, DecoderChain, EncoderChain, Link, check_parts


class Block(Chain, DropoutLayer):
    def _link(self, layers: dict[str, Branch], norms: Sequence[LayerNorm]) -> None:
        kinds: dict[str, type] = {"feed_forward": FeedForward}
        if isinstance(self, EncoderChain) and isinstance(layers["attention"], RelativeAttention):
            kinds["attention"] = RelativeAttention
        check_parts((name, x, kinds.get(name, MultiHeadAttention)) for name, x in layers.items())
        if not isinstance(norms, list | tuple) or len(norms) != len(layers):
            raise ValueError(f"norms must be a list of {len(layers)} LayerNorms, one for each of {', '.join(layers)}")
        check_parts((f"norms[{i}]", norm, LayerNorm) for i, norm in enumerate(norms))
        self.norms = tuple(norms)
        self._join(
            [
                Link(layers[name], norm, self, name == "cross_attention")
                for name, norm in zip(layers, norms, strict=True)
            ]
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(str(link.layer) for link in self._links)}, pre_norm={self.pre_norm})"


class EncoderBlock(Block, EncoderChain):
    """Self-attention and then a feed-forward layer, each as norm(x + dropout(layer(x))).

    With `pre_norm`, each is x + dropout(layer(norm(x))) instead. Dropout acts while `train_flg` is set.
    """

    def __init__(
        self,
        attention: MultiHeadAttention | RelativeAttention,
        feed_forward: FeedForward,
        norms: Sequence[LayerNorm],
        dropout: float = 0.0,
        pre_norm: bool = False,
        *,
        seed: int | None = None,
    ) -> None:
        super().__init__("dropout", dropout, seed)
        self.attention, self.feed_forward, self.pre_norm = attention, feed_forward, checks.flag("pre_norm", pre_norm)
        self._link({"attention": attention, "feed_forward": feed_forward}, norms)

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
        causal: bool = False,
    ) -> Self:
        """A block with fresh weights."""
        fresh = Fresh(checks.whole_number("d_model", d_model, 1))
        layers = fresh.attention(n_heads, causal, attention_dropout), fresh.feed_forward(d_ff, activation)
        return cls(*layers, [fresh.norm() for _ in layers], dropout, pre_norm)


class DecoderBlock(Block, DecoderChain):
    """An `EncoderBlock` with attention to `memory` between its two layers. Its own attention is usually causal."""

    def __init__(
        self,
        attention: MultiHeadAttention,
        cross_attention: MultiHeadAttention,
        feed_forward: FeedForward,
        norms: Sequence[LayerNorm],
        dropout: float = 0.0,
        pre_norm: bool = False,
        *,
        seed: int | None = None,
    ) -> None:
        super().__init__("dropout", dropout, seed)
        self.attention, self.cross_attention, self.feed_forward = attention, cross_attention, feed_forward
        self.pre_norm = checks.flag("pre_norm", pre_norm)
        self._link({"attention": attention, "cross_attention": cross_attention, "feed_forward": feed_forward}, norms)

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
        causal: bool = True,
    ) -> Self:
        """A block with fresh weights."""
        fresh = Fresh(checks.whole_number("d_model", d_model, 1))
        own, cross = (
            fresh.attention(n_heads, causal, attention_dropout),
            fresh.attention(n_heads, False, attention_dropout),
        )
        layers = own, cross, fresh.feed_forward(d_ff, activation)
        return cls(*layers, [fresh.norm() for _ in layers], dropout, pre_norm)


AnyBlock = TypeVar("AnyBlock", EncoderBlock, DecoderBlock)


class Stack(Chain, Generic[AnyBlock]):
    _kind: type[AnyBlock]

    def __init__(self, blocks: Sequence[AnyBlock], final_norm: LayerNorm | None = None) -> None:
        if not isinstance(blocks, list | tuple) or not blocks:
            raise ValueError(f"blocks must be a list of one or more {self._kind.__name__}s")
        check_parts((f"blocks[{i}]", block, self._kind) for i, block in enumerate(blocks))
        check_parts([] if final_norm is None else [("final_norm", final_norm, LayerNorm)])
        if len({block.pre_norm for block in blocks}) > 1:
            raise ValueError("blocks must be all pre-norm or all post-norm")
        self.blocks: tuple[AnyBlock, ...] = tuple(blocks)
        self.final_norm, self.pre_norm, self.train_flg = final_norm, blocks[0].pre_norm, True
        self._join([link for block in blocks for link in block._links])

    @classmethod
    def create(cls, n_layers: int, d_model: int, n_heads: int, d_ff: int, **options: Any) -> Self:
        """`n_layers` fresh blocks, given the options of their `create`. Pre-norm ones get a final norm."""
        count = checks.whole_number("n_layers", n_layers, 1)
        blocks = [cls._kind.create(d_model, n_heads, d_ff, **options) for _ in range(count)]
        return cls(blocks, Fresh(d_model).norm() if blocks[0].pre_norm else None)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.blocks)} x {self.blocks[0]})"


class EncoderStack(Stack[EncoderBlock], EncoderChain):
    """`EncoderBlock`s in turn, and then `final_norm` if there is one. Its `train_flg` rules all their dropout."""

    _kind = EncoderBlock


class DecoderStack(Stack[DecoderBlock], DecoderChain):
    """`DecoderBlock`s in turn, and then `final_norm` if there is one. Its `train_flg` rules all their dropout."""

    _kind = DecoderBlock
