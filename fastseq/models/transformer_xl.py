"""Transformer-XL (Dai et al., 2019)."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Activation, Array
from fastseq.layers.fresh import Fresh
from fastseq.layers.relative_attention import RelativeAttention
from fastseq.layers.token_table import TokenTable
from fastseq.models import parts
from fastseq.models.continuation import Continuation, StatefulContinuation
from fastseq.models.inputs import Input, RowDropout
from fastseq.models.stack_model import CausalModel, fresh_stack


class TransformerXL(CausalModel):
    """A language model that reads a text in segments. Each layer also attends to its last `mem_len` inputs.

    Like an LSTM's state, that memory is carried from one call to the next, and gets no gradient. The output layer is
    the embedding, with a bias. `init_std=0` draws no weights.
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
    ) -> None:
        parts.check_sizes(vocab_size=vocab_size, d_model=d_model, n_layers=n_layers)
        fresh = Fresh(d_model, checks.number("init_std", init_std, 0))
        table = TokenTable(fresh.matrix(vocab_size, d_model), np.zeros(vocab_size, np.float32))
        attention = partial(fresh.relative_attention, n_heads, mem_len, attention_dropout)
        self.stack = fresh_stack(fresh, n_layers, attention, d_ff, activation, dropout, pre_norm)
        self._attentions = [x for block in self.stack.blocks if isinstance(x := block.attention, RelativeAttention)]
        self._input = Input(table, math.sqrt(d_model), None, RowDropout(dropout))
        self._output_dropout = RowDropout(dropout)
        self.params, self.grads = parts.joined(table, self.stack)

    @property
    def mem_len(self) -> int:
        """It may be set at any time, as for a longer memory in evaluation."""
        return self._attentions[0].mem_len

    @mem_len.setter
    def mem_len(self, steps: int) -> None:
        for layer in self._attentions:
            layer.mem_len = checks.whole_number("mem_len", steps, 0)

    def predict(self, xs: ArrayLike) -> Array:
        """The scores (N, T, V) of the token that follows each of xs, without dropout."""
        return self._scores(xs)

    def forward(self, xs: ArrayLike, ts: ArrayLike, train_flg: bool = True) -> np.float64:
        """The mean loss of predicting ts from xs. A label of -1 is not scored."""
        return self._loss(xs, ts, train_flg)

    def get_state(self) -> list[Array | None]:
        """Each layer's memory, (N, at most mem_len, D)."""
        return [layer.memory for layer in self._attentions]

    def set_state(self, memories: Sequence[Array | None]) -> None:
        if len(memories) != len(self._attentions):
            raise ValueError(f"memories has {len(memories)} entries, but the model has {len(self._attentions)} layers")
        for layer, memory in zip(self._attentions, memories, strict=True):
            layer.set_state(memory)

    def reset_state(self) -> None:
        for layer in self._attentions:
            layer.reset_state()

    def start_decoding(self, xs: ArrayLike, lengths: ArrayLike | None = None) -> Continuation:
        """Reads the prefixes xs (N, T), for sampling and the searches. A token attends to the `mem_len` before it."""
        return StatefulContinuation(self, xs, lengths, exact_steps=self.mem_len + 1)
