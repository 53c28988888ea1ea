"""Decoders in the style of Llama (Touvron et al., 2023), which Qwen2, Qwen3 and SmolLM share."""

import math
from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import DTypeLike

import fastseq
from fastseq import Affine, Checkpoint, EncoderBlock, EncoderStack, Fresh, PretrainedModel, checks
from fastseq.models.bases.hints import Activation, Array
from fastseq.models.bases.language_model import LanguageModel, refuse_heads
from fastseq.models.bases.model import block_weights, check_sizes, stack_options
from fastseq.models.bases.rotary_scaling import rotary_frequencies, rotary_options

CLASS_NAMES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3"}  # by model type
SUPPORTED: dict[str, list[Any]] = {
    "is_causal": [True],
    "use_sliding_window": [False],
    "attention_chunk_size": [],
    "partial_rotary_factor": [1],
    "rope_interleaved": [False],
}
CONFIG_KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "d_model",
    "num_attention_heads": "n_heads",
    "num_key_value_heads": "n_kv_heads",
    "head_dim": "head_width",
    "num_hidden_layers": "n_layers",
    "intermediate_size": "d_ff",
    "max_position_embeddings": "max_len",
    "attention_dropout": "attention_dropout",
    "hidden_act": "activation",
    "rms_norm_eps": "eps",
    "tie_word_embeddings": "tied",
    "attention_bias": "attention_bias",
    "mlp_bias": "mlp_bias",
}
DEFAULTS: dict[str, Any] = {"vocab_size": 32000, "d_model": 4096, "n_heads": 32, "n_layers": 32, "d_ff": 11008}
DEFAULTS |= {"eps": 1e-6, "tied": False, "attention_bias": False, "mlp_bias": False}
# Our name for each part of a block, and a checkpoint's. Where it has several, they lie side by side in ours.
NORM_NAMES = {
    "norms.0": "input_layernorm",
    "norms.1": "post_attention_layernorm",
    "attention.rotary.layers.0.queries": "self_attn.q_norm",
    "attention.rotary.layers.0.keys": "self_attn.k_norm",
}
PRODUCT_NAMES = {
    "attention.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention.out_proj": ["self_attn.o_proj"],
    "feed_forward.up": ["mlp.gate_proj", "mlp.up_proj"],
    "feed_forward.down": ["mlp.down_proj"],
}


class Llama(LanguageModel, PretrainedModel):
    """Pre-norm causal blocks, with RMS norms, rotary positions, grouped keys and gated feed-forward layers.

    The type "qwen2" gives the queries, keys and values a bias, and "qwen3" norms each head of queries and keys.
    """

    def __init__(
        self,
        vocab_size: int,
        *,
        d_model: int = 576,
        n_heads: int = 9,
        n_kv_heads: int | None = None,
        head_width: int | None = None,
        n_layers: int = 30,
        d_ff: int = 1536,
        max_len: int = 2048,
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        activation: Activation = "swish",
        eps: float = 1e-5,
        rope_base: float = 10000.0,
        rope_scaling: Mapping[str, Any] | None = None,
        tied: bool = True,
        attention_bias: bool = False,
        mlp_bias: bool = False,
        model_type: Literal["llama", "qwen2", "qwen3"] = "llama",
        init_std: float = 0.02,
        dtype: DTypeLike = np.float32,
    ) -> None:
        check_sizes(vocab_size=vocab_size, d_model=d_model, n_layers=n_layers, max_len=max_len)
        self.model_type = checks.choice("model_type", model_type, list(CLASS_NAMES))
        self.max_len = max_len
        self.rope_base = rope_base
        self.rope_scaling = rope_scaling
        std = checks.number("init_std", init_std, 0)
        fresh = Fresh(d_model, std, eps=eps, bias=mlp_bias and model_type == "llama", dtype=dtype)
        for_attention = Fresh(d_model, std, bias=attention_bias or model_type == "qwen2", dtype=dtype)

        def block() -> EncoderBlock:
            attention = for_attention.attention(
                n_heads, True, attention_dropout, n_kv_heads=n_kv_heads, head_width=head_width
            )
            width = attention.head_width
            frequencies = rotary_frequencies(width, rope_base, rope_scaling)
            attention.rotary = fastseq.RotaryPositions(width, frequencies=frequencies)
            if model_type == "qwen2":
                attention.out_proj = Affine(attention.out_proj.params[0], None)
            if model_type == "qwen3":
                per_head = Fresh(width, eps=eps, dtype=dtype)
                norms = fastseq.HeadNorms(per_head.rms_norm(), per_head.rms_norm(), n_heads, width)
                attention.rotary = fastseq.Sequential(norms, attention.rotary)
            feed_forward = fresh.gated_feed_forward(d_ff, activation)
            for last in (attention.out_proj, feed_forward.down) if std else ():
                last.params[0] /= math.sqrt(2 * n_layers)  # the sum of the branches must not grow with depth
            return EncoderBlock(attention, feed_forward, [fresh.rms_norm(), fresh.rms_norm()], dropout, pre_norm=True)

        self.table = fresh.table(vocab_size)
        self.stack = EncoderStack([block() for _ in range(n_layers)], fresh.rms_norm())
        # Decoding reads each word's weights as a row, as it does in a table.
        self.output_layer = None if checks.flag("tied", tied) else Affine(fresh.matrix(vocab_size, d_model).T, None)
        self.loss_layer = fastseq.TimeSoftmaxWithLoss()

    def _body_layers(self) -> list[Any]:
        return [self.stack]

    def architecture(self) -> dict[str, Any]:
        block = self.stack.blocks[0]
        own = {
            name: getattr(self, name) for name in ("vocab_size", "max_len", "model_type", "rope_base", "rope_scaling")
        }
        return own | stack_options(self.stack) | {
            "n_kv_heads": block.attention.n_kv_heads,
            "head_width": block.attention.head_width,
            "eps": block.norms[0].eps,
            "tied": self.output_layer is None,
            "attention_bias": len(block.attention.out_proj.params) > 1,
            "mlp_bias": len(block.feed_forward.down.params) > 1,
        }  # fmt: skip

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, head: Any, n_classes: int | None) -> Self:
        model_type = checkpoint.model_type(list(CLASS_NAMES))
        refuse_heads(checkpoint, head, n_classes)
        options = checkpoint.options(CONFIG_KEYS, **DEFAULTS, max_len=2048 if model_type == "llama" else 32768)
        classes = [[CLASS_NAMES[model_type] + kind] for kind in ("ForCausalLM", "Model")]
        supported = {"architectures": classes, "layer_types": [["full_attention"] * options["n_layers"]]}
        if model_type == "llama":  # the others have a switch for it
            supported["sliding_window"] = []
        checkpoint.expect(SUPPORTED | supported, prefix="model.")
        if model_type == "qwen3":
            options.setdefault("head_width", 128)
        options |= rotary_options(checkpoint, options["max_len"])
        tables = options["vocab_size"] * options["d_model"] * (1 if options["tied"] else 2)
        checkpoint.check_size(tables + block_weights(options, products=3))
        model = cls(**options, model_type=model_type, init_std=0)
        ties = {"lm_head.weight": "model.embed_tokens.weight"} if options["tied"] else {}
        checkpoint.fill(model.checkpoint_views(model.named_params()), ties=ties, unneeded=r".*rotary_emb\.inv_freq")
        model.generation = checkpoint.generation(model.vocab_size)
        return model

    def checkpoint_config(self) -> dict[str, Any]:
        kind = {"model_type": self.model_type, "architectures": [f"{CLASS_NAMES[self.model_type]}ForCausalLM"]}
        rotary = {"rope_theta": self.rope_base, "rope_scaling": self.rope_scaling and dict(self.rope_scaling)}
        options = self.architecture()
        if self.model_type == "llama" and options["d_model"] % options["n_heads"]:
            raise ValueError("transformers has no class for a Llama whose n_heads does not divide its d_model")
        return kind | Checkpoint.config_for(CONFIG_KEYS, options) | rotary

    def checkpoint_views(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """Its matrices are (outputs, inputs)."""
        views = {"model.embed_tokens.weight": arrays["table.W"], "model.norm.weight": arrays["stack.final_norm.gamma"]}
        if self.output_layer is not None:
            views["lm_head.weight"] = arrays["output_layer.W"].T
        for i, block in enumerate(self.stack.blocks):
            for ours, theirs in NORM_NAMES.items():
                if (gamma := arrays.get(f"stack.blocks.{i}.{ours}.gamma")) is not None:
                    views[f"model.layers.{i}.{theirs}.weight"] = gamma
            # The heads before the keys, and before the values.
            heads = block.attention.n_heads + block.attention.n_kv_heads * np.arange(2)
            for ours, names in PRODUCT_NAMES.items():
                edges = (heads * block.attention.head_width).tolist() if ours == "attention.qkv" else len(names)
                for own_name, kind in ("W", "weight"), ("b", "bias"):
                    if (array := arrays.get(f"stack.blocks.{i}.{ours}.{own_name}")) is not None:
                        for theirs, view in zip(names, np.split(array.T, edges), strict=True):
                            views[f"model.layers.{i}.{theirs}.{kind}"] = view
        return views

    def __repr__(self) -> str:
        return self._describe(self.stack)
