"""The decoder-only Transformer, as GPT-2 has it (Radford et al., 2019)."""

import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from fastseq import (
    Checkpoint,
    EncoderBlock,
    EncoderStack,
    Fresh,
    LearnedPositions,
    PretrainedModel,
    TimeSoftmaxWithLoss,
    checks,
)
from fastseq.models.bases.hints import Activation, Array
from fastseq.models.bases.language_model import LanguageModel, refuse_heads
from fastseq.models.bases.model import block_weights, check_sizes, derived, dropout_layer, stack_options

SUPPORTED: dict[str, list[Any]] = {
    "architectures": [["GPT2LMHeadModel"], ["GPT2Model"]],
    "tie_word_embeddings": [True],
    "is_causal": [True],
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
}
CONFIG_KEYS = {
    "vocab_size": "vocab_size",
    "n_embd": "d_model",
    "n_head": "n_heads",
    "n_layer": "n_layers",
    "n_inner": "d_ff",
    "n_positions": "max_len",
    "resid_pdrop": "dropout",
    "attn_pdrop": "attention_dropout",
    "embd_pdrop": "embedding_dropout",
    "activation_function": "activation",
    "layer_norm_epsilon": "eps",
}
# transformers reads these names too.
SECOND_KEYS = {
    "hidden_size": "d_model",
    "num_attention_heads": "n_heads",
    "num_hidden_layers": "n_layers",
    "max_position_embeddings": "max_len",
}
DEFAULTS: dict[str, Any] = {"vocab_size": 50257, "d_model": 768, "n_heads": 12, "n_layers": 12, "max_len": 1024}
DEFAULTS |= {"attention_dropout": 0.1, "embedding_dropout": 0.1}
CAUSAL_MASKS = r"h\.\d+\.attn\.(masked_)?bias"
# A checkpoint's name for each layer of a block, and ours for its weight and its bias. GPT-2 keeps its matrices as
# (inputs, outputs), with Q, K and V side by side, just as we do.
BLOCK_NAMES = {
    "ln_1": ["norms.0.gamma", "norms.0.beta"],
    "attn.c_attn": ["attention.qkv.W", "attention.qkv.b"],
    "attn.c_proj": ["attention.out_proj.W", "attention.out_proj.b"],
    "ln_2": ["norms.1.gamma", "norms.1.beta"],
    "mlp.c_fc": ["feed_forward.up.W", "feed_forward.up.b"],
    "mlp.c_proj": ["feed_forward.down.W", "feed_forward.down.b"],
}


class GPT(LanguageModel, PretrainedModel):
    """Pre-norm causal blocks over learned positions, for up to `max_len` tokens. The defaults are GPT-2's smallest.

    Past its entry in `lengths`, a sequence costs no work and has no effect. `init_std=0` draws no weights.
    """

    def __init__(
        self,
        vocab_size: int,
        *,
        d_model: int = 768,
        n_heads: int = 12,
        n_layers: int = 12,
        d_ff: int = 3072,
        max_len: int = 1024,
        dropout: float = 0.1,
        attention_dropout: float = 0.0,
        embedding_dropout: float | None = None,
        activation: Activation = "gelu_tanh",
        eps: float = 1e-5,
        init_std: float = 0.02,
        dtype: DTypeLike = np.float32,
    ) -> None:
        check_sizes(vocab_size=vocab_size, d_model=d_model, n_layers=n_layers, max_len=max_len)
        fresh = Fresh(d_model, checks.number("init_std", init_std, 0), eps=eps, dtype=dtype)

        def block() -> EncoderBlock:
            attention = fresh.attention(n_heads, True, attention_dropout)
            feed_forward = fresh.feed_forward(d_ff, activation)
            for last in (attention.out_proj, feed_forward.down) if init_std else ():
                last.params[0] /= math.sqrt(2 * n_layers)  # the sum of the branches must not grow with depth
            return EncoderBlock(attention, feed_forward, [fresh.norm(), fresh.norm()], dropout, pre_norm=True)

        self.table = fresh.table(vocab_size)
        self.positions = LearnedPositions(fresh.matrix(max_len, d_model))
        first_ratio = dropout if embedding_dropout is None else embedding_dropout
        self.stack = EncoderStack([block() for _ in range(n_layers)], fresh.norm())
        self.input_dropout = dropout_layer("embedding_dropout", first_ratio)
        self.loss_layer = TimeSoftmaxWithLoss()

    def _body_layers(self) -> list[Any]:
        return [self.positions, self.input_dropout, self.stack]

    @derived
    def max_len(self) -> int | None:
        return getattr(self.positions, "max_len", None)

    def architecture(self) -> dict[str, Any]:
        own = {"vocab_size": self.vocab_size, "max_len": self.positions.max_len, "eps": self.stack.final_norm.eps}
        return own | stack_options(self.stack) | {"embedding_dropout": self.input_dropout.dropout_ratio}

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, head: Any, n_classes: int | None) -> Self:
        checkpoint.model_type(["gpt2"])
        refuse_heads(checkpoint, head, n_classes)
        checkpoint.expect(SUPPORTED, prefix="transformer.")
        options = checkpoint.options(CONFIG_KEYS | SECOND_KEYS, **DEFAULTS)
        options.setdefault("d_ff", 4 * options["d_model"])
        checkpoint.check_size(
            (options["vocab_size"] + options["max_len"]) * options["d_model"] + block_weights(options)
        )
        model = cls(**options, init_std=0)
        views = GPT.checkpoint_views(model, GPT.named_params(model))
        checkpoint.fill(views, ties={"lm_head.weight": "transformer.wte.weight"}, unneeded=CAUSAL_MASKS)
        model.generation = checkpoint.generation(model.vocab_size)
        return model

    def checkpoint_config(self) -> dict[str, Any]:
        kind = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
        return kind | Checkpoint.config_for(CONFIG_KEYS, self.architecture())

    def checkpoint_views(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        views = {
            "wte.weight": arrays["table.W"],
            "wpe.weight": arrays["positions.W"],
            "ln_f.weight": arrays["stack.final_norm.gamma"],
            "ln_f.bias": arrays["stack.final_norm.beta"],
        }
        for i in range(len(self.stack.blocks)):
            for theirs, (weight, bias) in BLOCK_NAMES.items():
                views[f"h.{i}.{theirs}.weight"] = arrays[f"stack.blocks.{i}.{weight}"]
                views[f"h.{i}.{theirs}.bias"] = arrays[f"stack.blocks.{i}.{bias}"]
        return {f"transformer.{name}": view for name, view in views.items()}

    def __repr__(self) -> str:
        return self._describe(self.stack)
