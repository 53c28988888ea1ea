"""The text-to-text encoder-decoder (Raffel et al., 2020), and its later versions such as Flan-T5."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

import fastseq
from fastseq import Affine, BucketBias, Checkpoint, Fresh, PretrainedModel, Reuse, checks
from fastseq.models.bases.encoder_decoder import EncoderDecoderModel
from fastseq.models.bases.hints import Activation, Array
from fastseq.models.bases.language_model import refuse_heads
from fastseq.models.bases.model import block_weights, check_sizes, dropout_layer, stack_options

CLASS_NAME = "T5ForConditionalGeneration"
SUPPORTED: dict[str, list[Any]] = {
    "architectures": [[CLASS_NAME], ["T5WithLMHeadModel"], ["T5Model"]],
    "is_encoder_decoder": [True],
}
CONFIG_KEYS = {
    "vocab_size": "vocab_size",
    "d_model": "d_model",
    "num_heads": "n_heads",
    "d_kv": "head_width",
    "num_layers": "n_layers",
    "num_decoder_layers": "n_decoder_layers",
    "d_ff": "d_ff",
    "relative_attention_num_buckets": "n_buckets",
    "relative_attention_max_distance": "max_distance",
    "dropout_rate": "dropout",
    "dense_act_fn": "activation",
    "is_gated_act": "gated",
    "layer_norm_epsilon": "eps",
    "decoder_start_token_id": "start_id",
    "scale_decoder_outputs": "scaled",
}
DEFAULTS: dict[str, Any] = {"vocab_size": 32128, "d_model": 512, "n_heads": 8, "head_width": 64, "n_layers": 6}
DEFAULTS |= {"d_ff": 2048}
# Each name of a feed-forward layer ends in one of these. It begins with "gated-" if it has a gate.
ACTIVATIONS: dict[str, Activation] = {"relu": "relu", "gelu": "gelu", "gelu_new": "gelu_tanh", "silu": "swish"}
UNNEEDED = r"(en|de)coder\.embed_tokens\.weight|decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias.*"


class T5(EncoderDecoderModel, PretrainedModel):
    """Pre-norm blocks with RMS norms and no biases. A stack's blocks know positions by one shared `BucketBias`.

    The defaults are t5-small's. A target begins with `start_id`. With `scaled`, the decoder's last states are divided
    by sqrt(d_model). `pad_id` is taken out of a sentence wherever it stands, unless a `mask` (N, S) says what is real.
    """

    def __init__(
        self,
        vocab_size: int,
        *,
        d_model: int = 512,
        n_heads: int = 8,
        head_width: int = 64,
        n_layers: int = 6,
        n_decoder_layers: int | None = None,
        d_ff: int = 2048,
        n_buckets: int = 32,
        max_distance: int = 128,
        dropout: float = 0.1,
        activation: Activation = "relu",
        gated: bool = False,
        eps: float = 1e-6,
        tied: bool = True,
        scaled: bool = True,
        start_id: int = 0,
        pad_id: int = 0,
        init_std: float = 1.0,
        dtype: DTypeLike = np.float32,
    ) -> None:
        """`init_std` is the table's. A matrix's is that over the root of its inputs."""
        n_decoder_layers = n_layers if n_decoder_layers is None else n_decoder_layers
        check_sizes(vocab_size=vocab_size, d_model=d_model, n_layers=n_layers, n_decoder_layers=n_decoder_layers)
        check_sizes(n_heads=n_heads, head_width=head_width, d_ff=d_ff, n_buckets=n_buckets)
        self.start_id = checks.whole_number("start_id", start_id, 0, vocab_size - 1)
        self.pad_id = checks.whole_number("pad_id", pad_id)
        std = checks.number("init_std", init_std, 0)
        fresh = Fresh(d_model, std * d_model**-0.5, eps=eps, bias=False, dtype=dtype)

        def attention(causal: bool, bias: BucketBias | None) -> Any:
            layer = fresh.attention(
                n_heads, causal, dropout, head_width=head_width, scale=1, score_bias=bias and Reuse(bias)
            )
            if std:
                layer.qkv.params[0][:, : n_heads * head_width] *= head_width**-0.5  # in place of the scores' scale
            return layer

        def feed_forward() -> Any:
            layer = (fresh.gated_feed_forward if checks.flag("gated", gated) else fresh.feed_forward)(d_ff, activation)
            if std:
                layer.down.params[0] *= (d_model / d_ff) ** 0.5
            return layer

        def encoder_block() -> Any:
            norms = [fresh.rms_norm() for _ in range(2)]
            return fastseq.EncoderBlock(attention(False, self.encoder_bias), feed_forward(), norms, dropout, True)

        def decoder_block() -> Any:
            layers = attention(True, self.decoder_bias), attention(False, None), feed_forward()
            return fastseq.DecoderBlock(*layers, [fresh.rms_norm() for _ in range(3)], dropout, True)

        self.source_table = None
        self.table = Fresh(d_model, std, dtype=dtype).table(vocab_size)
        self.source_dropout = dropout_layer("dropout", dropout)
        self.encoder_bias = BucketBias(fresh.matrix(n_buckets, n_heads), max_distance)
        self.encoder = fastseq.EncoderStack([encoder_block() for _ in range(n_layers)], fresh.rms_norm())
        self.memory_dropout = dropout_layer("dropout", dropout)
        self.target_dropout = dropout_layer("dropout", dropout)
        self.decoder_bias = BucketBias(fresh.matrix(n_buckets, n_heads), max_distance, two_way=False)
        self.decoder = fastseq.DecoderStack([decoder_block() for _ in range(n_decoder_layers)], fresh.rms_norm())
        self.output_dropout = dropout_layer("dropout", dropout)
        self.output_scale = fastseq.Scale(d_model**-0.5) if checks.flag("scaled", scaled) else None
        self.output_layer = None if checks.flag("tied", tied) else Affine(fresh.matrix(vocab_size, d_model).T, None)
        self.loss_layer = fastseq.TimeSoftmaxWithLoss()

    def _encoder_layers(self) -> list[Any]:
        return [self.source_dropout, self.encoder, self.memory_dropout]

    def _decoder_layers(self) -> list[Any]:
        return [self.target_dropout, self.decoder, self.output_dropout, self.output_scale]

    def forward(  # type: ignore[override]
        self, xs: ArrayLike, ts: ArrayLike, mask: ArrayLike | None = None, train_flg: bool = True
    ) -> np.float64:
        """xs (N, S) and ts (N, T) -> the mean loss of the targets, but for the start id that begins each."""
        return self._loss(self._sources(xs, mask=mask), ts, train_flg)

    def predict(self, xs: ArrayLike, ts: ArrayLike, mask: ArrayLike | None = None) -> Array:
        """The scores (N, T, V) of the token that follows each of ts, without dropout. Padding gets zeros."""
        return self._scores(self._sources(xs, mask=mask), ts)

    def architecture(self) -> dict[str, Any]:
        block = self.encoder.blocks[0]
        options = stack_options(self.encoder)
        del options["attention_dropout"]
        return options | {
            "vocab_size": self.vocab_size,
            "head_width": block.attention.head_width,
            "n_decoder_layers": len(self.decoder.blocks),
            "n_buckets": len(self.encoder_bias.W),
            "max_distance": self.encoder_bias.max_distance,
            "gated": isinstance(block.feed_forward, fastseq.GatedFeedForward),
            "eps": block.norms[0].eps,
            "tied": self.output_layer is None,
            "scaled": self.output_scale is not None,
            "start_id": self.start_id,
            "pad_id": self.pad_id,
        }

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, head: Any, n_classes: int | None) -> Self:
        checkpoint.model_type(["t5"])
        refuse_heads(checkpoint, head, n_classes)
        checkpoint.expect(SUPPORTED)
        config = checkpoint.config
        kind = str(config.get("feed_forward_proj") or "relu")
        activation = "gelu_tanh" if kind == "gated-gelu" else ACTIVATIONS.get(kind.removeprefix("gated-"))
        if activation is None:
            raise checkpoint.refusal("feed_forward_proj")
        # Older configs have one key for both tying and scaling. Newer ones call an unscaled output tied, even if not.
        is_plain = config.get("tie_word_embeddings") is not False
        implied = {"activation": activation, "gated": kind.startswith("gated-"), "scaled": is_plain}
        options = checkpoint.options(CONFIG_KEYS | {"pad_token_id": "pad_id"}, **DEFAULTS | implied)
        if config.get("pad_token_id", 0) is None:
            options["pad_id"] = -1
        options["tied"] = "lm_head.weight" not in checkpoint or (is_plain and options["scaled"])
        layers = options["n_layers"] + options.get("n_decoder_layers", options["n_layers"])
        tables = options["vocab_size"] * options["d_model"] * (1 if options["tied"] else 2)
        checkpoint.check_size(tables + block_weights(options | {"n_layers": layers}, products=3))
        model = cls(**options, init_std=0)
        seconds = ["encoder.embed_tokens.weight", *["lm_head.weight"] * options["tied"]]
        ties = dict.fromkeys(seconds, "shared.weight")
        checkpoint.fill(model.checkpoint_views(model.named_params()), ties=ties, unneeded=UNNEEDED)
        model.generation = checkpoint.generation(model.vocab_size)
        return model

    def checkpoint_config(self) -> dict[str, Any]:
        options = self.architecture()
        config = Checkpoint.config_for(CONFIG_KEYS, options)
        return config | {
            "model_type": "t5",
            "architectures": [CLASS_NAME],
            "is_encoder_decoder": True,
            "feed_forward_proj": "gated-" * options["gated"] + config["dense_act_fn"],
            "tie_word_embeddings": options["tied"],
            "pad_token_id": self.pad_id if self.pad_id >= 0 else None,
        }

    def checkpoint_views(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Its matrices are (outputs, inputs)."""
        views = {"shared.weight": arrays["table.W"]}
        if self.output_layer is not None:
            views["lm_head.weight"] = arrays["output_layer.W"].T
        for side, stack in ("encoder", self.encoder), ("decoder", self.decoder):
            views[f"{side}.final_layer_norm.weight"] = arrays[f"{side}.final_norm.gamma"]
            views[f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"] = arrays[f"{side}_bias.W"]
            for i, block in enumerate(stack.blocks):
                for j, products in enumerate(_product_names(block)):
                    layer = f"{side}.block.{i}.layer.{j}"
                    views[f"{layer}.layer_norm.weight"] = arrays[f"{side}.blocks.{i}.norms.{j}.gamma"]
                    for ours, names in products.items():
                        parts = np.split(arrays[f"{side}.blocks.{i}.{ours}.W"].T, len(names))
                        views |= {f"{layer}.{name}.weight": part for name, part in zip(names, parts, strict=True)}
        return views

    def __repr__(self) -> str:
        return self._describe(self.encoder, self.decoder)


def _product_names(block: Any) -> list[dict[str, list[str]]]:
    """For each of its layers, our name of each product, and a checkpoint's for its parts, which lie side by side."""
    attentions = {"attention": "SelfAttention", "cross_attention": "EncDecAttention"}
    layers = [
        {f"{ours}.qkv": [f"{theirs}.{x}" for x in "qkv"], f"{ours}.out_proj": [f"{theirs}.o"]}
        for ours, theirs in attentions.items()
        if hasattr(block, ours)
    ]
    first = ["wi_0", "wi_1"] if isinstance(block.feed_forward, fastseq.GatedFeedForward) else ["wi"]
    up = [f"DenseReluDense.{name}" for name in first]
    return [*layers, {"feed_forward.up": up, "feed_forward.down": ["DenseReluDense.wo"]}]
