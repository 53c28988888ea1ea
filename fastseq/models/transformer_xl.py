"""Transformer-XL (Dai et al., 2019)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

import fastseq as fs
from fastseq import checks
from fastseq.backends.contract import Activation, Array
from fastseq.layers.state import HasMemory
from fastseq.models.bases.config import ModelConfig, Ratio, Size, block_weights
from fastseq.models.bases.language_model import LanguageModel


@dataclass(kw_only=True)
class TransformerXLConfig(ModelConfig):
    vocab_size: Size
    d_model: Size = 256
    n_heads: Size = 4
    n_layers: Size = 4
    d_ff: Size = 1024
    mem_len: int = 64
    dropout: Ratio = 0.1
    attention_dropout: Ratio = 0.0
    activation: Activation = "relu"
    pre_norm: bool = True

    def weight_count(self) -> int:
        return self.vocab_size * self.d_model + block_weights(self.settings())


class TransformerXL(LanguageModel, HasMemory):
    """A language model that reads a text in segments. Each layer also attends to its last `mem_len` inputs.

    Like an LSTM's state, that memory is carried from one call to the next, and gets no gradient. In decoding, a token
    attends to the `mem_len` before it. The output layer is the embedding, with a bias.
    The settings are those of `TransformerXLConfig`.
    """

    config_class = TransformerXLConfig
    uses_cache = True

    def __init__(
        self, vocab_size: int, *, init_std: float = 0.02, dtype: DTypeLike = np.float32, **settings: Any
    ) -> None:
        self.config = config = TransformerXLConfig(vocab_size=vocab_size, **settings)
        fresh = fs.Fresh(config.d_model, checks.number("init_std", init_std, 0), dtype=dtype)

        def block() -> fs.EncoderBlock:
            attention = fresh.relative_attention(config.n_heads, config.mem_len, config.attention_dropout)
            feed_forward = fresh.feed_forward(config.d_ff, config.activation)
            return fs.EncoderBlock(
                attention, feed_forward, [fresh.norm(), fresh.norm()], config.dropout, config.pre_norm
            )

        self.table = fresh.table(vocab_size, scale=math.sqrt(config.d_model), output_bias=True)
        self.input_dropout = fs.TimeDropout(config.dropout)
        self.stack = fs.EncoderStack(
            [block() for _ in range(config.n_layers)], fresh.norm() if config.pre_norm else None
        )
        self.output_dropout = fs.TimeDropout(config.dropout)
        self.loss_layer = fs.TimeSoftmaxWithLoss()

    def decoder_forward(self, x: Array, seq: fs.Sequences, needs_dx: bool) -> Array:
        x = self.call(self.input_dropout, x, seq=seq)
        x = self.call(self.stack, x, seq=seq, needs_dx=needs_dx or fs.needs_backward(self.input_dropout))
        return self.call(self.output_dropout, x, seq=seq)

    def decoder_backward(self, dhs: Array) -> Array | None:
        return fs.backward_through(dhs, self.output_dropout, self.stack, self.input_dropout)

    def get_state(self) -> list[Array | None]:
        """Each layer's memory, (N, at most mem_len, D)."""
        return [state[0] if len(state) == 1 else state for state in super().get_state()]

    def set_state(self, memories: Sequence[Any]) -> None:
        super().set_state([memory if isinstance(memory, list | tuple) else [memory] for memory in memories])
