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
    """The hyperparameters of a `Transformer`.

    The defaults are those of the base model in "Attention Is All You Need".

    Parameters
    ----------
    vocab_size : int
        The size of the vocabulary. If `tgt_vocab_size` is given, this is the size of the source vocabulary.
    tgt_vocab_size : int, optional
        The size of a separate target vocabulary. Without it, both embeddings and the output layer share one matrix.
    d_model : int, default 512
        The width of the hidden states, D.
    n_heads : int, default 8
        The number of attention heads. It must divide `d_model`.
    n_layers : int, default 6
        The number of encoder blocks.
    n_decoder_layers : int, optional
        The number of decoder blocks. The default is `n_layers`.
    d_ff : int, default 2048
        The inner width of the feed-forward layers, F.
    dropout : float, default 0.1
        The dropout probability of the embeddings, and of the output of each attention and feed-forward layer.
    attention_dropout : float, default 0.0
        The dropout probability of the attention weights.
    label_smoothing : float, default 0.1
        The fraction of each label's probability that the loss spreads evenly over the vocabulary.
    activation : str or Layer, default "relu"
        The activation of the feed-forward layers: ``"relu"``, ``"gelu"``, ``"gelu_tanh"``, ``"swish"`` or a layer.
    pre_norm : bool, default False
        If true, each `LayerNorm` comes before its layer, and each stack has a final norm. If false, each comes after
        the residual connection.
    rotary : bool, default False
        Whether each self-attention layer applies RoPE, in addition to the sinusoidal positions.
    gated : bool, default False
        Whether each block has a `GatedFeedForward` in place of a `FeedForward`.
    pad_id : int, default -1
        The id of padding. It is removed from sources and targets wherever it appears.
    """

    vocab_size: Size
    tgt_vocab_size: Size | None = None
    d_model: Size = 512
    n_heads: Size = 8
    n_layers: Size = 6
    n_decoder_layers: Size | None = None
    d_ff: Size = 2048
    dropout: Ratio = 0.1
    attention_dropout: Ratio = 0.0
    label_smoothing: float = 0.1
    activation: Activation = "relu"
    pre_norm: bool = False
    rotary: bool = False
    gated: bool = False
    pad_id: int = -1

    def __post_init__(self) -> None:
        super().__post_init__()
        self.n_decoder_layers = self.n_decoder_layers or self.n_layers
        self.pad_id = checks.whole_number("pad_id", self.pad_id)

    def weight_count(self) -> int:
        return (self.vocab_size + (self.tgt_vocab_size or 0)) * self.d_model + block_weights(self.settings())


class Transformer(PositionedEncoderDecoder):
    """The encoder-decoder of "Attention Is All You Need" (Vaswani et al., 2017).

    With the default post-norm blocks, and without dropout::

        m = table(xs) + sinusoids                        # the embeddings are scaled by sqrt(d_model)
        for each encoder block:
            m = layer_norm(m + attention(m))
            m = layer_norm(m + feed_forward(m))

        y = table(ts) + sinusoids
        for each decoder block:
            y = layer_norm(y + causal_attention(y))
            y = layer_norm(y + cross_attention(y, m))
            y = layer_norm(y + feed_forward(y))
        logits = y @ table.W.T

    It works with `fit`, `greedy_search` and `beam_search`, and with the book's `Trainer` and `eval_seq2seq`.

    Parameters
    ----------
    vocab_size : int
        The size of the vocabulary. If `tgt_vocab_size` is given, this is the size of the source vocabulary.
    tgt_vocab_size : int, optional
        The size of a separate target vocabulary.
    dtype : dtype, default np.float32
        The type of the weights. Use ``np.float64`` to check gradients.
    **settings
        The other hyperparameters. See `TransformerConfig`.

    Attributes
    ----------
    config : TransformerConfig
        The hyperparameters.
    source_table : TokenTable or None
        The embedding of the sources, if they have their own vocabulary.
    table : TokenTable
        The embedding of the targets, which is also the output layer.
    source_positions, target_positions : SinusoidalPositions
        The position encodings.
    source_dropout, target_dropout : TimeDropout
        The dropout of the embeddings.
    encoder : EncoderStack
        The encoder blocks.
    decoder : DecoderStack
        The decoder blocks.
    loss_layer : TimeSoftmaxWithLoss
        The cross-entropy loss.

    Notes
    -----
    `params` lists the weights of `source_table`, `table`, `encoder` and `decoder`, in that order.

    After `predict`, ``model.decoder.blocks[i].cross_attention.weights()`` returns block i's attention to the source, of
    shape (N, n_heads, T, S).

    Examples
    --------
    >>> model = fastseq.Transformer(10, d_model=16, n_heads=2, n_layers=1, d_ff=32)
    >>> sources, targets = [[4, 5, 6, 7]], [[0, 8, 9]]  # the target begins with the start id, 0
    >>> model.predict(sources, targets).shape
    (1, 3, 10)

    After `predict`, the cross-attention weights (N, heads, T, S) show where each target token looked:

    >>> model.decoder.blocks[0].cross_attention.weights().shape
    (1, 2, 3, 4)
    """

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
        """The label smoothing of the loss. Setting it updates both `loss_layer` and `config`."""
        return self.loss_layer.label_smoothing

    @label_smoothing.setter
    def label_smoothing(self, share: float) -> None:
        self.loss_layer.label_smoothing = self.config.label_smoothing = share
