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
    """The hyperparameters of a `TransformerXL`.

    Parameters
    ----------
    vocab_size : int
        The size of the vocabulary, V.
    d_model : int, default 256
        The width of the hidden states, D.
    n_heads : int, default 4
        The number of attention heads. It must divide `d_model`.
    n_layers : int, default 4
        The number of blocks.
    d_ff : int, default 1024
        The inner width of the feed-forward layers, F.
    mem_len : int, default 64
        The number of earlier steps that each block remembers. ``model.mem_len`` may be changed at any time.
    dropout : float, default 0.1
        The dropout probability of the embeddings, of the output of each attention and feed-forward layer, and of the
        last hidden states.
    attention_dropout : float, default 0.0
        The dropout probability of the attention weights.
    activation : str or Layer, default "relu"
        The activation of the feed-forward layers: ``"relu"``, ``"gelu"``, ``"gelu_tanh"``, ``"swish"`` or a layer.
    pre_norm : bool, default True
        If true, each `LayerNorm` comes before its layer, and there is a final norm. If false, each comes after the
        residual connection.
    """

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
    """A language model that reads a long text in segments, and remembers the earlier ones (Dai et al., 2019).

    Each attention layer also attends to its last `mem_len` inputs. With pre-norm blocks, and without dropout::

        x = table(xs)                                    # scaled by sqrt(d_model)
        for each block:
            x = x + relative_attention(layer_norm(x), memory)
            x = x + feed_forward(layer_norm(x))
        logits = layer_norm(x) @ table.W.T + table.b

    Like an LSTM's state, the memory is carried from one call to the next and gets no gradient. Call `reset_state`
    before a new text. In decoding, each token attends to the `mem_len` tokens before it.

    Parameters
    ----------
    vocab_size : int
        The size of the vocabulary, V.
    init_std : float, default 0.02
        The standard deviation of the initial weights, which are sampled from a normal distribution.
    dtype : dtype, default np.float32
        The type of the weights. Use ``np.float64`` to check gradients.
    **settings
        The other hyperparameters. See `TransformerXLConfig`.

    Attributes
    ----------
    config : TransformerXLConfig
        The hyperparameters.
    table : TokenTable
        The token embedding. With its bias, it is also the output layer.
    input_dropout, output_dropout : TimeDropout
        The dropout before and after the blocks.
    stack : EncoderStack
        The blocks. Each has a `RelativeAttention` with its own ``u`` and ``v``.
    loss_layer : TimeSoftmaxWithLoss
        The cross-entropy loss.

    Examples
    --------
    >>> model = fastseq.TransformerXL(10, d_model=16, n_heads=2, n_layers=1, d_ff=32, mem_len=4)
    >>> for segment in [[1, 2, 3]], [[4, 5, 6]]:
    ...     logits = model.predict(segment)
    >>> model.get_state()[0].shape
    (1, 4, 16)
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
        """Return a list of each block's memory: an array (N, at most `mem_len`, D), or None if it is empty."""
        return [state[0] if len(state) == 1 else state for state in super().get_state()]

    def set_state(self, memories: Sequence[Any]) -> None:
        """Restore the `memories` that `get_state` returned."""
        super().set_state([memory if isinstance(memory, list | tuple) else [memory] for memory in memories])
