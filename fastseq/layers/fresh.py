"""Creates layers with newly initialised weights."""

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
    """Seed NumPy's global RNG inside the block, and restore the RNG state afterwards."""
    state = np.random.get_state()
    np.random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(state)


class Fresh:
    """A factory for layers with newly initialised weights.

    A layer's own constructor takes its weight arrays, as in the book. The methods of this class take sizes instead,
    and create the arrays. Matrices are sampled from NumPy's global RNG, so they follow ``np.random.seed``. Biases start
    at zero, and the scales of norms at one.

    Parameters
    ----------
    d_model : int
        The width D of the layers' input and output.
    std : float, optional
        If given, matrices are sampled from a normal distribution with this standard deviation. By default they are
        Glorot-uniform. A `std` of 0 gives zeros, for weights that are about to be loaded.
    eps : float, optional
        The `eps` of the norms. By default, each kind of norm uses its own default.
    bias : bool, default True
        Whether linear layers and `LayerNorm` have biases.
    dtype : dtype, default np.float32
        The float type of the weights. Use ``np.float64`` for gradient checks.

    Examples
    --------
    A small language model in the style of Llama:

    >>> fresh = fastseq.Fresh(32, std=0.02, bias=False)
    >>> attention = fresh.attention(4, causal=True, rotary=fastseq.RotaryPositions(8))
    >>> blocks = [fastseq.Residual(layer, fresh.rms_norm()) for layer in (attention, fresh.gated_feed_forward(64))]
    >>> model = fastseq.LanguageModel(fresh.table(100), fastseq.Stack(blocks, fresh.rms_norm()))
    >>> model.predict([[1, 2, 3]]).shape
    (1, 3, 100)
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
        """Return a new weight matrix of shape (rows, cols)."""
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
        """Return W and b."""
        return self.matrix(inputs, outputs), self._bias(outputs)

    def affine(self, inputs: int, outputs: int) -> Affine:
        """Return an `Affine` layer from width `inputs` to width `outputs`."""
        return Affine(*self._linear(inputs, outputs))

    def table(self, vocab_size: int, *, scale: float = 1.0, output_bias: bool = False) -> TokenTable:
        """Return a `TokenTable` with an embedding matrix of shape (vocab_size, D).

        Parameters
        ----------
        vocab_size : int
            The vocabulary size, V.
        scale : float, default 1.0
            The factor by which the embeddings are multiplied when they are looked up.
        output_bias : bool, default False
            Whether an output layer that is tied to this embedding has a bias.

        Returns
        -------
        TokenTable
        """
        W = self.matrix(checks.whole_number("vocab_size", vocab_size, 1), self.d_model)
        return TokenTable(W, np.zeros(vocab_size, self.dtype) if output_bias else None, scale)

    def attention(self, n_heads: int, causal: bool = False, dropout: float = 0.0, **options: Any) -> MultiHeadAttention:
        """Return a `MultiHeadAttention` layer.

        Parameters
        ----------
        n_heads : int
            The number of query heads.
        causal : bool, default False
            Whether each token is kept from seeing later tokens.
        dropout : float, default 0.0
            The dropout probability of the attention weights.
        **options
            Any keyword-only options of `MultiHeadAttention`, such as `n_kv_heads` and `rotary`.

        Returns
        -------
        MultiHeadAttention
        """
        checks.whole_number("n_heads", n_heads, 1)
        key_heads = checks.whole_number("n_kv_heads", options.get("n_kv_heads") or n_heads, 1)
        head_width = checked_head_width(options.get("head_width"), self.d_model, n_heads)
        qkv = self._linear(self.d_model, (n_heads + 2 * key_heads) * head_width)
        out = self._linear(n_heads * head_width, self.d_model)
        return MultiHeadAttention(*qkv, *out, n_heads, causal, _ratio(dropout), **options)

    def relative_attention(self, n_heads: int, mem_len: int = 0, dropout: float = 0.0) -> RelativeAttention:
        """Return a `RelativeAttention` layer. `n_heads`, `mem_len` and `dropout` are as in that class."""
        D = self.d_model
        Wqkv = self.matrix(D, 3 * D)
        Wr = self.matrix(D, D)
        u = np.zeros(D, self.dtype)
        v = np.zeros(D, self.dtype)
        return RelativeAttention(Wqkv, Wr, u, v, *self._linear(D, D), n_heads, mem_len, _ratio(dropout))

    def two_way_attention(
        self, n_heads: int, mem_len: int = 0, dropout: float = 0.0, **options: Any
    ) -> TwoWayAttention:
        """Return a `TwoWayAttention` layer. `n_heads`, `mem_len`, `dropout` and the options are as in that class."""
        D = self.d_model
        Wqkv = self.matrix(D, 3 * D)
        Wr = self.matrix(D, D)
        u, v, s = (np.zeros(D, self.dtype) for _ in range(3))
        segments = self.matrix(2, D)
        Wo = self.matrix(D, D)
        return TwoWayAttention(Wqkv, Wr, u, v, s, segments, Wo, n_heads, mem_len, _ratio(dropout), **options)

    def feed_forward(self, d_ff: int, activation: Activation | Layer = "relu") -> FeedForward:
        """Return a `FeedForward` layer with hidden width `d_ff`.

        If `activation` is a layer, it is copied, so you can pass the same one for every block.
        """
        up = self._linear(self.d_model, checks.whole_number("d_ff", d_ff, 1))
        return FeedForward(*up, *self._linear(d_ff, self.d_model), copy.deepcopy(activation))

    def gated_feed_forward(self, d_ff: int, activation: Activation | Layer = "swish") -> GatedFeedForward:
        """Return a `GatedFeedForward` layer with hidden width `d_ff`.

        If `activation` is a layer, it is copied, so you can pass the same one for every block.
        """
        up = self._linear(self.d_model, 2 * checks.whole_number("d_ff", d_ff, 1))
        return GatedFeedForward(*up, *self._linear(d_ff, self.d_model), copy.deepcopy(activation))

    def activation(self, name: Activation) -> Layer:
        """Return the activation layer that `name` stands for: "relu", "gelu", "gelu_tanh" or "swish"."""
        return activation_layer(name)

    def norm(self) -> LayerNorm:
        """Return a `LayerNorm` of width D."""
        return LayerNorm(np.ones(self.d_model, self.dtype), self._bias(self.d_model), **self._norm_options)

    def rms_norm(self) -> RMSNorm:
        """Return an `RMSNorm` of width D."""
        return RMSNorm(np.ones(self.d_model, self.dtype), **self._norm_options)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.d_model}, std={self.std}, bias={self.bias}, dtype={self.dtype})"


def _ratio(attention_dropout: float) -> float:
    return checks.number("attention_dropout", attention_dropout, 0, 1, below_high=True)
