"""The encoder-decoder of "Attention Is All You Need" (Vaswani et al., 2017)."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

import fastseq as fs
from fastseq import checks
from fastseq.backends.contract import Activation
from fastseq.models.bases.config import ModelConfig, Ratio, Size, block_weights, setting
from fastseq.models.bases.encoder_decoder import PositionedEncoderDecoder


@dataclass(kw_only=True)
class TransformerConfig(ModelConfig):
    """The defaults are the paper's base model."""

    vocab_size: Size
    tgt_vocab_size: Size | None = None  # without it, one matrix is both embeddings and the output layer
    d_model: Size = 512
    n_heads: Size = 8
    n_layers: Size = 6
    n_decoder_layers: Size | None = None  # by default n_layers
    d_ff: Size = 2048
    dropout: Ratio = 0.1
    attention_dropout: Ratio = 0.0
    label_smoothing: float = 0.1
    activation: Activation = "relu"
    pre_norm: bool = False
    rotary: bool = False  # whether each self-attention also has RoPE
    gated: bool = False  # whether the feed-forward layers are gated
    pad_id: int = -1

    def __post_init__(self) -> None:
        super().__post_init__()
        self.n_decoder_layers = self.n_decoder_layers or self.n_layers
        self.pad_id = checks.whole_number("pad_id", self.pad_id)

    def weight_count(self) -> int:
        return (self.vocab_size + (self.tgt_vocab_size or 0)) * self.d_model + block_weights(self.settings())


class Transformer(PositionedEncoderDecoder):
    """From source ids xs (N, S) to target ids ts (N, T). The settings are those of `TransformerConfig`."""

    config_class = TransformerConfig
    pad_id = setting("pad_id")

    def __init__(
        self, vocab_size: int, tgt_vocab_size: int | None = None, *, dtype: DTypeLike = np.float32, **settings: Any
    ) -> None:
        self.config = config = TransformerConfig(vocab_size=vocab_size, tgt_vocab_size=tgt_vocab_size, **settings)
        D = config.d_model
        float_type = checks.float_type("dtype", dtype)

        def table(size: int) -> fs.TokenTable:
            return fs.TokenTable((np.random.randn(size, D) / math.sqrt(D)).astype(float_type), scale=math.sqrt(D))

        sizes = D, config.n_heads, config.d_ff
        options = {name: getattr(config, name) for name in ("dropout", "attention_dropout", "activation", "pre_norm")}
        self.source_table = None if tgt_vocab_size is None else table(vocab_size)
        self.table = table(tgt_vocab_size or vocab_size)
        self.source_positions = fs.SinusoidalPositions()
        self.source_dropout = fs.TimeDropout(config.dropout)
        self.encoder = fs.EncoderStack.create(config.n_layers, *sizes, dtype=dtype, **options)
        self.target_positions = fs.SinusoidalPositions()
        self.target_dropout = fs.TimeDropout(config.dropout)
        self.decoder = fs.DecoderStack.create(config.n_decoder_layers or 0, *sizes, dtype=dtype, **options)
        self.loss_layer = fs.TimeSoftmaxWithLoss(label_smoothing=config.label_smoothing)
        for block in *self.encoder.blocks, *self.decoder.blocks:
            if config.rotary:
                block.attention.rotary = fs.RotaryPositions(block.attention.head_width)
            if config.gated:
                block.feed_forward = fs.Fresh(D, dtype=dtype).gated_feed_forward(config.d_ff, config.activation)

    def architecture(self) -> dict[str, Any]:
        return {name: value for name, value in super().architecture().items() if value is not None}

    @property
    def label_smoothing(self) -> float:
        return self.loss_layer.label_smoothing

    @label_smoothing.setter
    def label_smoothing(self, share: float) -> None:
        self.loss_layer.label_smoothing = self.config.label_smoothing = share
