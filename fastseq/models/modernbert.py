"""The text encoder ModernBERT (Warner et al., 2024)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

import fastseq as fs
from fastseq import checks
from fastseq.backends.contract import Activation, Array
from fastseq.models.bases.config import ModelConfig, Ratio, Size, block_weights, setting
from fastseq.models.bases.encoder import Head
from fastseq.models.bases.heads import check_head
from fastseq.models.bases.model import with_dropout
from fastseq.models.bases.pretrained_encoder import HeadNames, PretrainedEncoder
from fastseq.models.bases.rope_scaling import unscaled_rope_base
from fastseq.models.bases.views import layer_views
from fastseq.models.bases.windows import FULL, SLIDING, checked_layer_types, layer_types_in, layer_types_of

# A checkpoint's name for each part of a block, and ours.
BLOCK_PARTS = {"attn_norm": "norms.0", "attn.Wqkv": "attention.qkv", "mlp_norm": "norms.1"}
BLOCK_PARTS |= {"mlp.Wi": "feed_forward.up", "mlp.Wo": "feed_forward.down"}
SHARED_HEAD = {"head.dense": "head_layer.layers.0", "head.norm": "head_layer.layers.2"}
CLASS_HEAD = SHARED_HEAD | {"classifier": "output_layer"}
HEAD_LAYERS = {"masked": SHARED_HEAD, "sequence": CLASS_HEAD, "token": CLASS_HEAD, "none": {}}


@dataclass(kw_only=True)
class ModernBertConfig(ModelConfig):
    """The hyperparameters of a `ModernBert`.

    The default sizes are those of ModernBERT-base.

    Parameters
    ----------
    vocab_size : int
        The size of the vocabulary, V.
    d_model, n_heads, n_layers, d_ff : int, default 768, 12, 22 and 1152
        The width D of the hidden states, the numbers of attention heads and of blocks, and the inner width F of the
        feed-forward layers.
    max_len : int, default 8192
        The maximum length of a sequence.
    head : {"masked", "sequence", "token", "none"}, default "masked"
        What the model predicts, as in `BertConfig`.
    n_classes : int, optional
        The number of classes. The ``"sequence"`` and ``"token"`` heads need it, and the other two refuse it.
    pooling : {"cls", "mean"}, default "cls"
        Whether the ``"sequence"`` head reads the first token's hidden state, or the mean of them all.
    layer_types : list of str, optional
        ``"full_attention"`` or ``"sliding_attention"`` for each block. By default every third is full, from the first.
    local_attention : int, default 128
        In a sliding layer, a token sees those that are up to half this many positions away.
    rope_base, local_rope_base : float, default 160000.0 and 10000.0
        The bases of the RoPE frequencies, in the full layers and in the sliding ones.
    dropout, attention_dropout, activation_dropout, head_dropout : float, default 0.0
        The dropout probabilities of the embeddings, of the attention's weights and output, inside the feed-forward
        layers, and before the classes.
    activation, head_activation : str, default "gelu"
        The activations of the gates and of the head: ``"relu"``, ``"gelu"``, ``"gelu_tanh"`` or ``"swish"``.
    eps : float, default 1e-5
        The `eps` of each `LayerNorm`.
    norm_bias, attention_bias, mlp_bias, head_bias : bool, default False
        Whether the norms, attention, the feed-forward layers and the head's first linear layer have biases.
    output_bias : bool, default True
        Whether the logits of the ``"masked"`` head have a bias.
    """

    vocab_size: Size
    d_model: Size = 768
    n_heads: Size = 12
    n_layers: Size = 22
    d_ff: Size = 1152
    max_len: Size = 8192
    head: Head = "masked"
    n_classes: Size | None = None
    pooling: Literal["cls", "mean"] = "cls"
    layer_types: Sequence[str] | None = None
    local_attention: Size = 128
    rope_base: float = 160000.0
    local_rope_base: float = 10000.0
    dropout: Ratio = 0.0
    attention_dropout: Ratio = 0.0
    activation_dropout: Ratio = 0.0
    head_dropout: Ratio = 0.0
    activation: Activation = "gelu"
    head_activation: Activation = "gelu"
    eps: float = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    head_bias: bool = False
    output_bias: bool = True

    model_types = ("modernbert",)
    prefix = "model."
    head_names = HeadNames(["ModernBert"], HEAD_LAYERS, "decoder", "decoder.bias", has_pooler=False)
    keys = {x: x for x in ("vocab_size", "local_attention", "attention_dropout", "norm_bias", "attention_bias")}
    keys |= {"hidden_size": "d_model", "num_attention_heads": "n_heads", "num_hidden_layers": "n_layers"}
    keys |= {"intermediate_size": "d_ff", "max_position_embeddings": "max_len", "classifier_pooling": "pooling"}
    keys |= {"embedding_dropout": "dropout", "mlp_dropout": "activation_dropout", "classifier_dropout": "head_dropout"}
    keys |= {"hidden_activation": "activation", "classifier_activation": "head_activation", "norm_eps": "eps"}
    keys |= {"mlp_bias": "mlp_bias", "classifier_bias": "head_bias", "decoder_bias": "output_bias"}
    defaults = {"vocab_size": 50368}
    supported = {"tie_word_embeddings": [True], "is_causal": [False], "partial_rotary_factor": [1]}

    def __post_init__(self) -> None:
        super().__post_init__()
        check_head(self.head, self.n_classes)
        checks.choice("pooling (classifier_pooling)", self.pooling, ["cls", "mean"])
        usual = layer_types_of(i % 3 for i in range(self.n_layers))
        self.layer_types = checked_layer_types("layer_types", self.layer_types or usual, self.n_layers)

    @classmethod
    def settings_in(cls, checkpoint: fs.Checkpoint) -> dict[str, Any]:
        settings = super().settings_in(checkpoint)
        implied = {"sliding_window": [settings["local_attention"] // 2]}
        checkpoint.expect(implied | {"head_dim": [settings["d_model"] // settings["n_heads"]]}, prefix=cls.prefix)
        period = checkpoint.options({"global_attn_every_n_layers": "period"}, period=3)["period"]
        return settings | {
            "layer_types": layer_types_in(checkpoint, layer_types_of(i % period for i in range(settings["n_layers"]))),
            "rope_base": unscaled_rope_base(checkpoint, FULL, "global_rope_theta", cls.rope_base),
            "local_rope_base": unscaled_rope_base(checkpoint, SLIDING, "local_rope_theta", cls.local_rope_base),
        }

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {
            "architectures": self.head_names.architectures(self.head),
            "layer_types": self.layer_types,
            "global_rope_theta": self.rope_base,
            "local_rope_theta": self.local_rope_base,
        }

    def weight_count(self) -> int:
        return self.vocab_size * self.d_model + block_weights(self.settings(), matrices=3)


class ModernBert(PretrainedEncoder):
    """The text encoder ModernBERT (Warner et al., 2024), which reads up to 8,192 tokens.

    It has pre-norm blocks with RoPE and gated feed-forward layers, and most of them attend only to a sliding window.
    Without dropout::

        x = layer_norm(table(ids))
        for each block:
            x = x + attention(layer_norm(x))              # the first block has no norm here
            x = x + gated_feed_forward(layer_norm(x))
        x = layer_norm(x)

        h      = layer_norm(activation(affine(x)))        # for head="sequence", x is pooled first
        logits = output_layer(h)                          # or h @ table.W.T + table.b, for head="masked"

    It ignores `type_ids`, and a `mask` may leave out only the ends of a sequence.

    Parameters
    ----------
    vocab_size : int
        The size of the vocabulary, V.
    init_std : float, default 0.02
        The standard deviation of the initial weights, which are sampled from a normal distribution.
    dtype : dtype, default np.float32
        The type of the weights. Use ``np.float64`` to check gradients.
    **settings
        The other hyperparameters, including `head` and `n_classes`. See `ModernBertConfig`.

    Attributes
    ----------
    config : ModernBertConfig
        The hyperparameters.
    input_layer : Sequential
        The norm and the dropout of the embeddings.
    stack : EncoderStack
        The blocks and the final norm.

    Examples
    --------
    >>> model = fastseq.ModernBert(10, d_model=16, n_heads=2, n_layers=3, d_ff=32)
    >>> [block.attention.window for block in model.stack.blocks]
    [None, 65, 65]
    """

    config_class = ModernBertConfig
    tokenwise = True
    _measures_distances = True
    max_len = setting("max_len")

    def __init__(
        self, vocab_size: int, *, init_std: float = 0.02, dtype: DTypeLike = np.float32, **settings: Any
    ) -> None:
        self.config = config = ModernBertConfig(vocab_size=vocab_size, **settings)
        D = config.d_model

        def fresh(bias: bool) -> fs.Fresh:
            return fs.Fresh(D, checks.number("init_std", init_std, 0), eps=config.eps, bias=bias, dtype=dtype)

        def block(i: int, layer_type: str) -> fs.EncoderBlock:
            slides = layer_type == SLIDING
            window = config.local_attention // 2 + 1 if slides else None
            attention = fresh(config.attention_bias).attention(
                config.n_heads, False, config.attention_dropout, window=window
            )
            base = config.local_rope_base if slides else config.rope_base
            attention.rotary = fs.RotaryPositions(attention.head_width, base, float32_angles=True)
            attention.out_proj = with_dropout(attention.out_proj, config.attention_dropout)
            feed_forward = fresh(config.mlp_bias).gated_feed_forward(config.d_ff, config.activation)
            feed_forward.activation = with_dropout(feed_forward.activation, config.activation_dropout)
            return fs.EncoderBlock(attention, feed_forward, [norm() if i else None, norm()], pre_norm=True)

        norm = fresh(config.norm_bias).norm
        self.table = fresh(True).table(vocab_size, output_bias=config.head == "masked" and config.output_bias)
        self.input_layer = fs.Sequential(norm(), fs.TimeDropout(config.dropout))
        self.stack = fs.EncoderStack([block(i, kind) for i, kind in enumerate(config.layer_types or ())], norm())
        if config.head == "sequence" and config.pooling == "mean":
            self.head_pooling = fs.MeanPooling()
        if config.head != "none":
            dense = fresh(config.head_bias).affine(D, D)
            self.head_layer = fs.Sequential(dense, fresh(True).activation(config.head_activation), norm())
        if config.n_classes is not None:
            self.head_layer.layers.append(fs.TimeDropout(config.head_dropout))
            self.output_layer = fresh(True).affine(D, config.n_classes)
        self.loss_layer = fs.TimeSoftmaxWithLoss()

    def encoder_forward(self, x: Array, type_ids: Array, seq: fs.Sequences, needs_dx: bool) -> Array:
        x = self.call(self.input_layer, x, seq=seq)
        return self._call_last(self.stack, x, seq, needs_dx or fs.needs_backward(self.input_layer))

    def encoder_backward(self, dhs: Array) -> Array | None:
        return fs.backward_through(dhs, self.stack, self.input_layer)

    def checkpoint_views(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        prefix = "" if self.head == "none" else self.config.prefix
        names = {
            f"{prefix}embeddings.tok_embeddings.weight": "table.W",
            f"{prefix}embeddings.norm": "input_layer.layers.0",
            f"{prefix}final_norm": "stack.final_norm",
        }
        out_proj = "attention.out_proj.layers.0" if self.config.attention_dropout else "attention.out_proj"
        parts = BLOCK_PARTS | {"attn.Wo": out_proj}
        for i in range(self.config.n_layers):
            names |= {f"{prefix}layers.{i}.{theirs}": f"stack.blocks.{i}.{ours}" for theirs, ours in parts.items()}
        return layer_views(arrays, names | self.config.head_names.of(self.head))
