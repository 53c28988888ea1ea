import math
from typing import NamedTuple

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Activation, Array
from fastseq.layers.feed_forward import FeedForward
from fastseq.layers.multi_head_attention import MultiHeadAttention
from fastseq.layers.normalization import LayerNorm
from fastseq.layers.relative_attention import RelativeAttention


class Fresh(NamedTuple):
    """Makes float32 parts, with weights from NumPy's global stream and zero biases."""

    d_model: int
    std: float | None = None  # of normal weights; Glorot-uniform ones if None
    eps: float = 1e-5

    def matrix(self, rows: int, cols: int) -> Array:
        if self.std == 0:  # for weights that are about to be loaded, which takes less time than drawing them
            return np.zeros((rows, cols), np.float32)
        if self.std is not None:
            return np.random.normal(0, self.std, (rows, cols)).astype(np.float32)
        limit = math.sqrt(6 / (rows + cols))
        return np.random.uniform(-limit, limit, (rows, cols)).astype(np.float32)

    def affine(self, inputs: int, outputs: int) -> tuple[Array, Array]:
        return self.matrix(inputs, outputs), np.zeros(outputs, np.float32)

    def attention(self, n_heads: int, causal: bool, dropout: float) -> MultiHeadAttention:
        D = self.d_model
        return MultiHeadAttention(*self.affine(D, 3 * D), *self.affine(D, D), n_heads, causal, _ratio(dropout))

    def relative_attention(self, n_heads: int, mem_len: int, dropout: float) -> RelativeAttention:
        D = self.d_model
        Wqkv, Wr, u, v = self.matrix(D, 3 * D), self.matrix(D, D), np.zeros(D, np.float32), np.zeros(D, np.float32)
        return RelativeAttention(Wqkv, Wr, u, v, *self.affine(D, D), n_heads, mem_len, _ratio(dropout))

    def feed_forward(self, d_ff: int, activation: Activation) -> FeedForward:
        D, F = self.d_model, checks.whole_number("d_ff", d_ff, 1)
        return FeedForward(*self.affine(D, F), *self.affine(F, D), activation)

    def norm(self) -> LayerNorm:
        return LayerNorm(np.ones(self.d_model, np.float32), np.zeros(self.d_model, np.float32), self.eps)


def _ratio(attention_dropout: float) -> float:
    return checks.number("attention_dropout", attention_dropout, 0, 1, below_high=True)
