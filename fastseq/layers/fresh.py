"""Layers with new weights."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastseq import checks
from fastseq.backends.contract import Activation, Array
from fastseq.backends.pages import paged_zeros
from fastseq.layers.activation import activation_layer
from fastseq.layers.affine import Affine
from fastseq.layers.attention.heads import checked_head_width
from fastseq.layers.attention.multi_head import MultiHeadAttention
from fastseq.layers.attention.relative import RelativeAttention
from fastseq.layers.attention.two_way import TwoWayAttention
from fastseq.layers.base import Layer
from fastseq.layers.feed_forward import FeedForward, GatedFeedForward
from fastseq.layers.normalization import LayerNorm, RMSNorm
from fastseq.layers.token_table import TokenTable


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds NumPy's global RNG inside the block, and restores the RNG state afterwards."""
    state = np.random.get_state()
    np.random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(state)


class Fresh:
    """Makes layers of width `d_model`, with weights from NumPy's global RNG.

    Matrices are Glorot-uniform, or normal if `std` is given. A `std` of 0 gives zeros, for weights that are about to
    be loaded. Biases are zero, or absent without `bias`. `eps` is that of the norms, or else each one's default.
    An `activation` that is a layer is copied, so that one can be given for every block.
    """

    def __init__(
        self,
        d_model: int,
        std: float | None = None,
        *,
        eps: float | None = None,
        bias: bool = True,
        dtype: DTypeLike = np.float32,
    ) -> None:
        self.d_model = checks.whole_number("d_model", d_model, 1)
        self.std = None if std is None else checks.number("std", std, 0)
        self.bias = checks.flag("bias", bias)
        self.dtype = checks.float_type("dtype", dtype)
        self._norm_options = {} if eps is None else {"eps": eps}

    def matrix(self, rows: int, cols: int) -> Array:
        shape = checks.whole_number("rows", rows, 1), checks.whole_number("cols", cols, 1)
        if self.std == 0:
            return paged_zeros(shape, self.dtype)
        if self.std is not None:
            return np.random.normal(0, self.std, shape).astype(self.dtype)
        limit = math.sqrt(6 / (rows + cols))
        return np.random.uniform(-limit, limit, shape).astype(self.dtype)

    def _bias(self, width: int) -> Array | None:
        return np.zeros(width, self.dtype) if self.bias else None

    def _linear(self, inputs: int, outputs: int) -> tuple[Array, Array | None]:
        """-> W and b"""
        return self.matrix(inputs, outputs), self._bias(outputs)

    def affine(self, inputs: int, outputs: int) -> Affine:
        return Affine(*self._linear(inputs, outputs))

    def table(self, vocab_size: int, *, scale: float = 1.0, output_bias: bool = False) -> TokenTable:
        W = self.matrix(checks.whole_number("vocab_size", vocab_size, 1), self.d_model)
        return TokenTable(W, np.zeros(vocab_size, self.dtype) if output_bias else None, scale)

    def attention(self, n_heads: int, causal: bool = False, dropout: float = 0.0, **options: Any) -> MultiHeadAttention:
        """The options are the keywords of `MultiHeadAttention`."""
        checks.whole_number("n_heads", n_heads, 1)
        key_heads = checks.whole_number("n_kv_heads", options.get("n_kv_heads") or n_heads, 1)
        head_width = checked_head_width(options.get("head_width"), self.d_model, n_heads)
        qkv = self._linear(self.d_model, (n_heads + 2 * key_heads) * head_width)
        out = self._linear(n_heads * head_width, self.d_model)
        return MultiHeadAttention(*qkv, *out, n_heads, causal, _ratio(dropout), **options)

    def relative_attention(self, n_heads: int, mem_len: int = 0, dropout: float = 0.0) -> RelativeAttention:
        D = self.d_model
        Wqkv = self.matrix(D, 3 * D)
        Wr = self.matrix(D, D)
        u = np.zeros(D, self.dtype)
        v = np.zeros(D, self.dtype)
        return RelativeAttention(Wqkv, Wr, u, v, *self._linear(D, D), n_heads, mem_len, _ratio(dropout))

    def two_way_attention(
        self, n_heads: int, mem_len: int = 0, dropout: float = 0.0, **options: Any
    ) -> TwoWayAttention:
        """The options are the keywords of `TwoWayAttention`."""
        D = self.d_model
        Wqkv = self.matrix(D, 3 * D)
        Wr = self.matrix(D, D)
        u, v, s = (np.zeros(D, self.dtype) for _ in range(3))
        segments = self.matrix(2, D)
        Wo = self.matrix(D, D)
        return TwoWayAttention(Wqkv, Wr, u, v, s, segments, Wo, n_heads, mem_len, _ratio(dropout), **options)

    def feed_forward(self, d_ff: int, activation: Activation | Layer = "relu") -> FeedForward:
        up = self._linear(self.d_model, checks.whole_number("d_ff", d_ff, 1))
        return FeedForward(*up, *self._linear(d_ff, self.d_model), copy.deepcopy(activation))

    def gated_feed_forward(self, d_ff: int, activation: Activation | Layer = "swish") -> GatedFeedForward:
        up = self._linear(self.d_model, 2 * checks.whole_number("d_ff", d_ff, 1))
        return GatedFeedForward(*up, *self._linear(d_ff, self.d_model), copy.deepcopy(activation))

    def activation(self, name: Activation) -> Layer:
        """The layer for one of `FeedForward`'s names."""
        return activation_layer(name)

    def norm(self) -> LayerNorm:
        return LayerNorm(np.ones(self.d_model, self.dtype), self._bias(self.d_model), **self._norm_options)

    def rms_norm(self) -> RMSNorm:
        return RMSNorm(np.ones(self.d_model, self.dtype), **self._norm_options)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.d_model}, std={self.std}, bias={self.bias}, dtype={self.dtype})"


def _ratio(attention_dropout: float) -> float:
    return checks.number("attention_dropout", attention_dropout, 0, 1, below_high=True)
