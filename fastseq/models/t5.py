"""The text-to-text encoder-decoder (Raffel et al., 2020), and its later versions such as Flan-T5."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import fastseq as fs
from fastseq import checks
from fastseq.backends.contract import Activation, Array
from fastseq.layers.tree import AnyLayer
from fastseq.models.bases.config import ModelConfig, Ratio, Size, block_weights, setting
from fastseq.models.bases.encoder_decoder import EncoderDecoderModel
from fastseq.models.bases.views import joined_views, layer_views

# Each name of a feed-forward layer ends in one of these. It begins with "gated-" if it has a gate.
ACTIVATIONS: dict[str, Activation] = {"relu": "relu", "gelu": "gelu", "gelu_new": "gelu_tanh", "silu": "swish"}
UNNEEDED = r"(en|de)coder\.embed_tokens\.weight|decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias.*"


@dataclass(kw_only=True)
class T5Config(ModelConfig):
    """The hyperparameters of a `T5`.

    The defaults are those of t5-small. Flan-T5 has ``gated=True``, ``activation="gelu_tanh"``, ``tied=False`` and
    ``scaled=False``.

    Parameters
    ----------
    vocab_size : int
        The size of the vocabulary, V.
    d_model, n_heads, head_width : int, default 512, 8 and 64
        The width D of the hidden states, the number of attention heads, and the width of each head.
    n_layers, n_decoder_layers : int, default 6 and `n_layers`
        The numbers of encoder and of decoder blocks.
    d_ff : int, default 2048
        The inner width of the feed-forward layers, F.
    n_buckets : int, default 32
        The number of ranges of distance that each have a learned bias. See `BucketBias`.
    max_distance : int, default 128
        All distances from about this one upwards share the last bucket.
    dropout : float, default 0.1
        The dropout probability of the embeddings, the attention weights, the output of each attention and feed-forward
        layer, and the output of each stack.
    activation : str or Layer, default "relu"
        The activation of the feed-forward layers: ``"relu"``, ``"gelu"``, ``"gelu_tanh"``, ``"swish"`` or a layer.
    gated : bool, default False
        Whether each block has a `GatedFeedForward` in place of a `FeedForward`.
    eps : float, default 1e-6
        The `eps` of each `RMSNorm`.
    tied : bool, default True
        Whether the output layer shares the embedding matrix.
    scaled : bool, default True
        Whether the decoder's last hidden states are divided by ``sqrt(d_model)``.
    start_id : int, default 0
        The id that begins each target.
    pad_id : int, default 0
        The id of padding. It is removed wherever it appears, except at the start of a target, and in a source that has
        a `mask`.
    """

    vocab_size: Size
    d_model: Size = 512
    n_heads: Size = 8
    head_width: Size = 64
    n_layers: Size = 6
    n_decoder_layers: Size | None = None
    d_ff: Size = 2048
    n_buckets: Size = 32
    max_distance: Size = 128
    dropout: Ratio = 0.1
    activation: Activation = "relu"
    gated: bool = False
    eps: float = 1e-6
    tied: bool = True
    scaled: bool = True
    start_id: int = 0
    pad_id: int = 0

    model_types = ("t5",)
    class_name = "T5ForConditionalGeneration"
    keys = {name: name for name in ("vocab_size", "d_model", "d_ff")}
    keys |= {"num_heads": "n_heads", "d_kv": "head_width", "dropout_rate": "dropout", "layer_norm_epsilon": "eps"}
    keys |= {"num_layers": "n_layers", "num_decoder_layers": "n_decoder_layers", "decoder_start_token_id": "start_id"}
    keys |= {"relative_attention_num_buckets": "n_buckets", "relative_attention_max_distance": "max_distance"}
    keys |= {"dense_act_fn": "activation", "is_gated_act": "gated", "scale_decoder_outputs": "scaled"}
    aliases = {"pad_token_id": "pad_id"}
    defaults = {"vocab_size": 32128}
    supported = {
        "architectures": [[class_name], ["T5WithLMHeadModel"], ["T5Model"]],
        "is_encoder_decoder": [True],
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        self.n_decoder_layers = self.n_decoder_layers or self.n_layers
        self.start_id = checks.whole_number("start_id", self.start_id, 0, self.vocab_size - 1)
        self.pad_id = checks.whole_number("pad_id", self.pad_id)

    @classmethod
    def settings_in(cls, checkpoint: fs.Checkpoint) -> dict[str, Any]:
        settings = super().settings_in(checkpoint)
        config = checkpoint.config
        kind = str(config.get("feed_forward_proj") or "relu")
        activation = "gelu_tanh" if kind == "gated-gelu" else ACTIVATIONS.get(kind.removeprefix("gated-"))
        if activation is None:
            raise checkpoint.refusal("feed_forward_proj")
        # Older configs have one key for both tying and scaling. Newer ones call an unscaled output tied, even if not.
        is_plain = config.get("tie_word_embeddings") is not False
        implied = {"activation": activation, "gated": kind.startswith("gated-"), "scaled": is_plain}
        settings |= checkpoint.options(cls.keys, **implied)
        if config.get("pad_token_id", 0) is None:
            settings["pad_id"] = -1
        return settings | {"tied": "lm_head.weight" not in checkpoint or (is_plain and settings["scaled"])}

    def to_json(self) -> dict[str, Any]:
        config = super().to_json()
        return config | {
            "is_encoder_decoder": True,
            "feed_forward_proj": "gated-" * self.gated + config["dense_act_fn"],
            "tie_word_embeddings": self.tied,
            "pad_token_id": self.pad_id if self.pad_id >= 0 else None,
        }

    def weight_count(self) -> int:
        return self.vocab_size * self.d_model * (1 if self.tied else 2) + block_weights(self.settings(), matrices=3)


class T5(EncoderDecoderModel, fs.PretrainedModel):
    """The text-to-text encoder-decoder T5 (Raffel et al., 2020), and later versions such as Flan-T5.

    It has pre-norm blocks with RMSNorm, and its linear layers have no biases. There is no position embedding. Instead,
    self-attention adds a learned bias for the distance between two tokens. Without dropout::

        m = table(xs)
        for each encoder block:
            m = m + attention(rms_norm(m), encoder_bias)
            m = m + feed_forward(rms_norm(m))
        m = rms_norm(m)

        y = table(ts)
        for each decoder block:
            y = y + causal_attention(rms_norm(y), decoder_bias)
            y = y + cross_attention(rms_norm(y), m)
            y = y + feed_forward(rms_norm(y))
        logits = (rms_norm(y) / sqrt(d_model)) @ table.W.T        # if scaled and tied

    It works with `fit`, `greedy_search` and `beam_search`. See :doc:`/docs/t5_and_xlnet`.

    Parameters
    ----------
    vocab_size : int
        The size of the vocabulary, V.
    init_std : float, default 1.0
        The standard deviation of the initial embedding. That of a linear layer is this divided by the square root of
        `d_model`, or of `d_ff` for the second layer of a feed-forward layer. The queries' weights are also divided by
        ``sqrt(head_width)``, since T5 does not scale its attention scores.
    dtype : dtype, default np.float32
        The type of the weights. Use ``np.float64`` to check gradients.
    **settings
        The other hyperparameters. See `T5Config`.

    Attributes
    ----------
    config : T5Config
        The hyperparameters.
    table : TokenTable
        The embedding of both sources and targets.
    encoder, decoder : EncoderStack and DecoderStack
        The blocks of each side, and their final norm.
    encoder_bias, decoder_bias : BucketBias
        The relative position biases. Each is shared by all the blocks of its stack.
    source_dropout, memory_dropout, target_dropout, output_dropout : TimeDropout
        The dropout before and after the encoder, and before and after the decoder.
    output_scale : Scale or None
        The division by ``sqrt(d_model)``, or None if the model is not `scaled`.
    output_layer : Affine or None
        The output layer, or None if it is tied to `table`.
    loss_layer : TimeSoftmaxWithLoss
        The cross-entropy loss.
    """

    config_class = T5Config
    unneeded_tensors = UNNEEDED
    uses_cache = True
    _encoder_only = "source_dropout", "encoder_bias", "encoder", "memory_dropout"
    _decoder_only = "target_dropout", "decoder_bias", "decoder", "output_dropout", "output_scale"
    start_id = setting("start_id")
    pad_id = setting("pad_id")

    def __init__(
        self, vocab_size: int, *, init_std: float = 1.0, dtype: DTypeLike = np.float32, **settings: Any
    ) -> None:
        self.config = config = T5Config(vocab_size=vocab_size, **settings)
        D = config.d_model
        std = checks.number("init_std", init_std, 0)
        fresh = fs.Fresh(D, std * D**-0.5, eps=config.eps, bias=False, dtype=dtype)

        def attention(causal: bool, bias: fs.BucketBias | None) -> AnyLayer:
            width = config.head_width
            shared = bias and fs.Reuse(bias)
            layer = fresh.attention(
                config.n_heads, causal, config.dropout, head_width=width, scale=1, score_bias=shared
            )
            if std:
                layer.qkv.params[0][:, : config.n_heads * width] *= width**-0.5  # T5 does not scale attention scores
            return layer

        def feed_forward() -> AnyLayer:
            layer = (fresh.gated_feed_forward if config.gated else fresh.feed_forward)(config.d_ff, config.activation)
            if std:
                layer.down.params[0] *= (D / config.d_ff) ** 0.5
            return layer

        def encoder_block() -> fs.EncoderBlock:
            norms = [fresh.rms_norm() for _ in range(2)]
            return fs.EncoderBlock(attention(False, self.encoder_bias), feed_forward(), norms, config.dropout, True)

        def decoder_block() -> fs.DecoderBlock:
            layers = attention(True, self.decoder_bias), attention(False, None), feed_forward()
            return fs.DecoderBlock(*layers, [fresh.rms_norm() for _ in range(3)], config.dropout, True)

        self.table = fs.Fresh(D, std, dtype=dtype).table(vocab_size)
        self.source_dropout = fs.TimeDropout(config.dropout)
        self.encoder_bias = fs.BucketBias(fresh.matrix(config.n_buckets, config.n_heads), config.max_distance)
        self.encoder = fs.EncoderStack([encoder_block() for _ in range(config.n_layers)], fresh.rms_norm())
        self.memory_dropout = fs.TimeDropout(config.dropout)
        self.target_dropout = fs.TimeDropout(config.dropout)
        self.decoder_bias = fs.BucketBias(
            fresh.matrix(config.n_buckets, config.n_heads), config.max_distance, two_way=False
        )
        self.decoder = fs.DecoderStack([decoder_block() for _ in range(config.n_decoder_layers or 0)], fresh.rms_norm())
        self.output_dropout = fs.TimeDropout(config.dropout)
        self.output_scale = fs.Scale(D**-0.5) if config.scaled else None
        self.output_layer = None if config.tied else fs.Affine(fresh.matrix(vocab_size, D).T, None)
        self.loss_layer = fs.TimeSoftmaxWithLoss()

    def encoder_forward(self, x: Array, seq: fs.Sequences, needs_dx: bool) -> Array:
        x = self.call(self.source_dropout, x, seq=seq)
        x = self.call(self.encoder, x, seq=seq, needs_dx=needs_dx or fs.needs_backward(self.source_dropout))
        return self.call(self.memory_dropout, x, seq=seq)

    def encoder_backward(self, dmemory: Array) -> Array | None:
        return fs.backward_through(dmemory, self.memory_dropout, self.encoder, self.source_dropout)

    def decoder_forward(self, x: Array, seq: fs.Sequences, needs_dx: bool) -> Array:
        x = self.call(self.target_dropout, x, seq=seq)
        x = self.call(self.decoder, x, seq=seq, needs_dx=needs_dx or fs.needs_backward(self.target_dropout))
        x = self.call(self.output_dropout, x, seq=seq)
        return self.call(self.output_scale, x, seq=seq)

    def decoder_backward(self, dhs: Array) -> Array | None:
        return fs.backward_through(dhs, self.output_scale, self.output_dropout, self.decoder, self.target_dropout)

    def forward(  # type: ignore[override]
        self, xs: ArrayLike, ts: ArrayLike, mask: ArrayLike | None = None, train_flg: bool = True
    ) -> np.float64:
        """Return the mean cross-entropy loss of the targets `ts` (N, T), as `EncoderDecoderModel.forward` does.

        `mask` (N, S) may be true or 1 at the real tokens of the sources `xs`, whatever their ids. It may exclude only
        the ends of a source.
        """
        return self._loss(self._sources(xs, mask=mask), ts, train_flg)

    def predict(self, xs: ArrayLike, ts: ArrayLike, mask: ArrayLike | None = None) -> Array:
        """Return the logits (N, T, V) of the token after each of `ts` (N, T), given the sources `xs` (N, S).

        `mask` is as in `forward`. No dropout is applied. The logits are zero at padding.
        """
        return self._logits(self._sources(xs, mask=mask), ts)

    def tied_tensors(self) -> Mapping[str, str]:
        return dict.fromkeys(["encoder.embed_tokens.weight", *["lm_head.weight"] * self.config.tied], "shared.weight")

    def checkpoint_views(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        views = layer_views(arrays, {"shared.weight": "table.W", "lm_head": "output_layer"})
        for side, count in ("encoder", self.config.n_layers), ("decoder", self.config.n_decoder_layers):
            bias = f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
            views |= layer_views(arrays, {f"{side}.final_layer_norm": f"{side}.final_norm", bias: f"{side}_bias.W"})
            for i in range(count):
                for j, linear_layers in enumerate(_linear_names(side, self.config.gated)):
                    layer = f"{side}.block.{i}.layer.{j}"
                    views |= layer_views(arrays, {f"{layer}.layer_norm": f"{side}.blocks.{i}.norms.{j}"})
                    for ours, names in linear_layers.items():
                        views |= joined_views(arrays, f"{side}.blocks.{i}.{ours}", [f"{layer}.{x}" for x in names])
        return views


def _linear_names(side: str, gated: bool) -> list[dict[str, list[str]]]:
    """For each branch of a block, our name for each linear layer, and a checkpoint's for the matrices in it."""
    attentions = {"attention": "SelfAttention"} | ({"cross_attention": "EncDecAttention"} if side == "decoder" else {})
    branches = [
        {f"{ours}.qkv": [f"{theirs}.{x}" for x in "qkv"], f"{ours}.out_proj": [f"{theirs}.o"]}
        for ours, theirs in attentions.items()
    ]
    up = [f"DenseReluDense.{name}" for name in (["wi_0", "wi_1"] if gated else ["wi"])]
    return [*branches, {"feed_forward.up": up, "feed_forward.down": ["DenseReluDense.wo"]}]
