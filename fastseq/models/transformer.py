"""The encoder-decoder of "Attention Is All You Need" (Vaswani et al., 2017)."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastseq import (
    DecoderStack,
    EncoderStack,
    Fresh,
    GatedFeedForward,
    RotaryPositions,
    SinusoidalPositions,
    TimeSoftmaxWithLoss,
    TokenTable,
    checks,
)
from fastseq.models.bases.encoder_decoder import EncoderDecoderModel
from fastseq.models.bases.hints import Activation
from fastseq.models.bases.model import check_sizes, dropout_layer, rows_of, stack_options


class Transformer(EncoderDecoderModel):
    """From source ids xs (N, S) to target ids ts (N, T). The defaults are the paper's base model.

    With one vocabulary, one matrix is both embeddings and the output layer; with `tgt_vocab_size`, the source has its
    own. `pad_id` is taken out of a sentence wherever it stands, so padding costs no work and has no effect.
    `rotary` adds rotary positions to each self-attention, and `gated` gives the feed-forward layers gates.
    """

    def __init__(
        self,
        vocab_size: int,
        tgt_vocab_size: int | None = None,
        *,
        d_model: int = 512,
        n_heads: int = 8,
        n_layers: int = 6,
        d_ff: int = 2048,
        dropout: float = 0.1,
        label_smoothing: float = 0.1,
        activation: Activation = "relu",
        pre_norm: bool = False,
        pad_id: int = -1,
        n_decoder_layers: int | None = None,
        attention_dropout: float = 0.0,
        rotary: bool = False,
        gated: bool = False,
        dtype: DTypeLike = np.float32,
    ) -> None:
        n_decoder_layers = n_layers if n_decoder_layers is None else n_decoder_layers
        check_sizes(vocab_size=vocab_size, d_model=d_model, n_layers=n_layers, n_decoder_layers=n_decoder_layers)
        if tgt_vocab_size is not None:
            check_sizes(tgt_vocab_size=tgt_vocab_size)
        self.pad_id = checks.whole_number("pad_id", pad_id)
        self.loss_layer = TimeSoftmaxWithLoss(label_smoothing=label_smoothing)
        float_type = checks.float_type("dtype", dtype)

        def table(size: int) -> TokenTable:
            scale = math.sqrt(d_model)
            return TokenTable((np.random.randn(size, d_model) / scale).astype(float_type), scale=scale)

        options = {
            "dropout": dropout,
            "attention_dropout": attention_dropout,
            "activation": activation,
            "pre_norm": pre_norm,
            "dtype": dtype,
        }
        self.source_table = None if tgt_vocab_size is None else table(vocab_size)
        self.table = table(tgt_vocab_size or vocab_size)
        self.source_positions = SinusoidalPositions()
        self.source_dropout = dropout_layer("dropout", dropout)
        self.encoder = EncoderStack.create(n_layers, d_model, n_heads, d_ff, **options)
        self.target_positions = SinusoidalPositions()
        self.target_dropout = dropout_layer("dropout", dropout)
        self.decoder = DecoderStack.create(n_decoder_layers, d_model, n_heads, d_ff, **options)
        for block in *self.encoder.blocks, *self.decoder.blocks:
            if checks.flag("rotary", rotary):
                block.attention.rotary = RotaryPositions(block.attention.head_width)
            if checks.flag("gated", gated):
                block.feed_forward = Fresh(d_model, dtype=dtype).gated_feed_forward(d_ff, activation)

    def _encoder_layers(self) -> list[Any]:
        return [self.source_positions, self.source_dropout, self.encoder]

    def _decoder_layers(self) -> list[Any]:
        return [self.target_positions, self.target_dropout, self.decoder]

    def architecture(self) -> dict[str, Any]:
        """The constructor's arguments that make a model like this one."""
        options = stack_options(self.encoder) | {"vocab_size": self.vocab_size, "pad_id": self.pad_id}
        if self.source_table is not None:
            options |= {"vocab_size": rows_of(self.source_table), "tgt_vocab_size": self.vocab_size}
        options["n_decoder_layers"] = len(self.decoder.blocks)
        block = self.encoder.blocks[0]
        options["rotary"] = getattr(block.attention, "rotary", None) is not None
        options["gated"] = isinstance(block.feed_forward, GatedFeedForward)
        return options | {"pre_norm": self.encoder.pre_norm, "label_smoothing": self.label_smoothing}

    @property
    def label_smoothing(self) -> float:
        return self.loss_layer.label_smoothing

    @label_smoothing.setter
    def label_smoothing(self, share: float) -> None:
        self.loss_layer.label_smoothing = share

    def __repr__(self) -> str:
        return self._describe(self.encoder, self.decoder)
