"""The usual Transformer blocks, and stacks of them. Any layer may stand in for any of their parts."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import DTypeLike

from fastseq import checks
from fastseq.backends.contract import Activation
from fastseq.layers.chain import PartList
from fastseq.layers.fresh import Fresh
from fastseq.layers.links import Branch
from fastseq.layers.protocol.calling import keywords_of
from fastseq.layers.residual import BlockChain, BranchingChain, DecoderChain, EncoderChain, Stack


class Block(BranchingChain):
    _layer_names: ClassVar[tuple[str, ...]]

    def _hold(self, layers: Sequence[Any], norms: Sequence[Any]) -> None:
        for name, layer in zip(self._layer_names, layers, strict=True):
            checks.layer(name, layer)
            setattr(self, name, layer)
        self.norms = PartList(self._checked_norms(norms))
        for i, norm in enumerate(norms):
            if norm is not None:
                checks.layer(f"norms[{i}]", norm)
        self._check_parts()
        self.train_flg = True  # it rules that of its parts

    def _checked_norms(self, norms: Any) -> Sequence[Any]:
        if not isinstance(norms, list | tuple) or len(norms) != len(self._layer_names):
            wanted = f"{len(self._layer_names)} LayerNorms or other layers"
            raise ValueError(f"norms must be a list of {wanted}, one for each of {', '.join(self._layer_names)}")
        return norms

    def _branches(self) -> list[Branch]:
        return [
            Branch(getattr(self, name), norm, self, name == "cross_attention")
            for name, norm in zip(self._layer_names, self._checked_norms(self.norms), strict=True)
        ]

    def _part_order(self) -> list[str]:
        """Each layer and then its norm, which is the order of the weight files."""
        return [name for i, layer in enumerate(self._layer_names) for name in (layer, f"norms.{i}")]

    def __repr__(self) -> str:
        layers = ", ".join(repr(getattr(self, name)) for name in self._layer_names)
        return f"{type(self).__name__}({layers}, pre_norm={self.pre_norm})"


class EncoderBlock(Block, EncoderChain):
    """Self-attention and then a feed-forward layer, each as norm(x + dropout(layer(x))).

    With `pre_norm`, each is x + dropout(layer(norm(x))) instead. Dropout acts while `train_flg` is set.
    """

    _layer_names = "attention", "feed_forward"
    attention: Any
    feed_forward: Any

    def __init__(
        self,
        attention: Any,
        feed_forward: Any,
        norms: Sequence[Any],
        dropout: float = 0.0,
        pre_norm: bool = False,
        *,
        seed: int | None = None,
    ) -> None:
        super().__init__(dropout, pre_norm, seed)
        self._hold([attention, feed_forward], norms)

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
        dtype: DTypeLike = np.float32,
    ) -> Self:
        """A block with fresh weights."""
        fresh = Fresh(d_model, dtype=dtype)
        attention = fresh.attention(n_heads, causal, attention_dropout)
        feed_forward = fresh.feed_forward(d_ff, activation)
        return cls(attention, feed_forward, [fresh.norm(), fresh.norm()], dropout, pre_norm)


class DecoderBlock(Block, DecoderChain):
    """An `EncoderBlock` with attention to `memory` between its two layers. Its own attention is usually causal."""

    _layer_names = "attention", "cross_attention", "feed_forward"
    attention: Any
    cross_attention: Any
    feed_forward: Any

    def __init__(
        self,
        attention: Any,
        cross_attention: Any,
        feed_forward: Any,
        norms: Sequence[Any],
        dropout: float = 0.0,
        pre_norm: bool = False,
        *,
        seed: int | None = None,
    ) -> None:
        super().__init__(dropout, pre_norm, seed)
        self._hold([attention, cross_attention, feed_forward], norms)

    @property
    def uses_cache(self) -> bool:  # type: ignore[override]
        return "seq" in keywords_of(self.cross_attention)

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
        dtype: DTypeLike = np.float32,
    ) -> Self:
        """A block with fresh weights."""
        fresh = Fresh(d_model, dtype=dtype)
        attention = fresh.attention(n_heads, causal, attention_dropout)
        cross_attention = fresh.attention(n_heads, False, attention_dropout)
        feed_forward = fresh.feed_forward(d_ff, activation)
        return cls(attention, cross_attention, feed_forward, [fresh.norm() for _ in range(3)], dropout, pre_norm)


class UsualStack(BlockChain):
    _block_kind: ClassVar[Any]

    def __init__(self, blocks: Sequence[Any], final_norm: Any = None) -> None:
        super().__init__(blocks, final_norm)
        self.train_flg = True  # it rules that of its blocks

    @property
    def pre_norm(self) -> bool:
        """That of its first block."""
        return getattr(self.blocks[0], "pre_norm", False)

    @classmethod
    def create(cls, n_layers: int, d_model: int, n_heads: int, d_ff: int, **options: Any) -> Self:
        """`n_layers` fresh blocks, given the options of their `create`. Pre-norm ones get a final norm."""
        count = checks.whole_number("n_layers", n_layers, 1)
        blocks = [cls._block_kind.create(d_model, n_heads, d_ff, **options) for _ in range(count)]
        fresh = Fresh(d_model, dtype=options.get("dtype", np.float32))
        return cls(blocks, fresh.norm() if blocks[0].pre_norm else None)


class EncoderStack(UsualStack, Stack):
    """A `Stack` that can `create` its `EncoderBlock`s."""

    _block_kind = EncoderBlock


class DecoderStack(UsualStack, DecoderChain):
    """The same for `DecoderBlock`s, or any others. Its forward also takes the memory."""

    _block_kind = DecoderBlock
