"""Transformer-XL (Dai et al., 2019)."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastseq import EncoderBlock, EncoderStack, Fresh, TimeSoftmaxWithLoss, checks
from fastseq.models.bases.hints import Activation, Array
from fastseq.models.bases.language_model import LanguageModel
from fastseq.models.bases.model import check_sizes, dropout_layer, stack_options


class TransformerXL(LanguageModel):
    """A language model that reads a text in segments. Each layer also attends to its last `mem_len` inputs.

    Like an LSTM's state, that memory is carried from one call to the next, and gets no gradient. In decoding, a token
    attends to the `mem_len` before it. The output layer is the embedding, with a bias. `init_std=0` draws no weights.
    """

    def __init__(
        self,
        vocab_size: int,
        *,
        d_model: int = 256,
        n_heads: int = 4,
        n_layers: int = 4,
        d_ff: int = 1024,
        mem_len: int = 64,
        dropout: float = 0.1,
        attention_dropout: float = 0.0,
        activation: Activation = "relu",
        pre_norm: bool = True,
        init_std: float = 0.02,
        dtype: DTypeLike = np.float32,
    ) -> None:
        check_sizes(vocab_size=vocab_size, d_model=d_model, n_layers=n_layers)
        fresh = Fresh(d_model, checks.number("init_std", init_std, 0), dtype=dtype)

        def block() -> EncoderBlock:
            attention = fresh.relative_attention(n_heads, mem_len, attention_dropout)
            feed_forward = fresh.feed_forward(d_ff, activation)
            return EncoderBlock(attention, feed_forward, [fresh.norm(), fresh.norm()], dropout, pre_norm)

        self.table = fresh.table(vocab_size, scale=math.sqrt(d_model), output_bias=True)
        self.input_dropout = dropout_layer("dropout", dropout)
        self.stack = EncoderStack([block() for _ in range(n_layers)], fresh.norm() if pre_norm else None)
        self.output_dropout = dropout_layer("dropout", dropout)
        self.loss_layer = TimeSoftmaxWithLoss()

    def _body_layers(self) -> list[Any]:
        return [self.input_dropout, self.stack, self.output_dropout]

    def architecture(self) -> dict[str, Any]:
        """The constructor's arguments that make a model like this one."""
        own = {"vocab_size": self.vocab_size, "mem_len": self.mem_len, "pre_norm": self.stack.pre_norm}
        return own | stack_options(self.stack)

    @property
    def mem_len(self) -> int:
        """It may be set at any time, as for a longer memory in evaluation."""
        return max((layer.mem_len for layer in self._layers_with("mem_len")), default=0)

    @mem_len.setter
    def mem_len(self, steps: int) -> None:
        for layer in self._layers_with("mem_len"):
            layer.mem_len = checks.whole_number("mem_len", steps, 0)

    def get_state(self) -> list[Array | None]:
        """Each layer's memory, (N, at most mem_len, D)."""
        return [state[0] if len(state) == 1 else state for state in super().get_state()]

    def set_state(self, memories: Sequence[Any]) -> None:
        super().set_state([memory if isinstance(memory, list | tuple) else [memory] for memory in memories])

    def __repr__(self) -> str:
        return self._describe(self.stack)
