"""The decoder-only Transformer, as GPT-2 has it (Radford et al., 2019)."""

import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from fastseq import Checkpoint, EncoderBlock, EncoderStack, Fresh, LearnedPositions, TimeSoftmaxWithLoss, checks
from fastseq.models.bases.hints import Activation, Array, StrPath
from fastseq.models.bases.language_model import LanguageModel
from fastseq.models.bases.model import check_sizes, derived, dropout_layer

SUPPORTED: dict[str, list[Any]] = {
    "architectures": [None, ["GPT2LMHeadModel"], ["GPT2Model"]],
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
}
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


class GPT(LanguageModel):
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
            for last in attention.out_proj, feed_forward.down:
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

    @classmethod
    def from_pretrained(cls, name_or_folder: StrPath) -> Self:
        """A GPT-2 checkpoint, by its Hugging Face name or from a folder in that layout."""
        options = options_of(name_or_folder)
        D = options["d_model"]
        with _open(name_or_folder) as checkpoint:
            checkpoint.require("wte.weight", (options["vocab_size"], D))
            checkpoint.require("wpe.weight", (options["max_len"], D))
            checkpoint.require(f"h.{options['n_layers'] - 1}.mlp.c_fc.weight", (D, options["d_ff"]))
            model = cls(**options, init_std=0)
            checkpoint.fill(checkpoint_views(model, GPT.named_params(model)))
            checkpoint.check_tie("lm_head.weight", model.table.W)
            checkpoint.finish(CAUSAL_MASKS)
        return model

    def __repr__(self) -> str:
        return self._describe(self.stack)


def _open(name: StrPath) -> Checkpoint:
    return Checkpoint(name, "gpt2", SUPPORTED, prefix="transformer.")


def options_of(name: StrPath) -> dict[str, Any]:
    """The constructor's arguments for a checkpoint."""
    config = _open(name)
    D = config.size("n_embd", 768)
    return {
        "vocab_size": config.size("vocab_size", 50257),
        "d_model": D,
        "n_heads": config.size("n_head", 12),
        "n_layers": config.layer_count("n_layer", 12),
        "d_ff": config.size("n_inner", 4 * D),
        "max_len": config.size("n_positions", 1024),
        "dropout": config.ratio("resid_pdrop", 0.1),
        "attention_dropout": config.ratio("attn_pdrop", 0.1),
        "embedding_dropout": config.ratio("embd_pdrop", 0.1),
        "activation": config.activation("activation_function", "gelu_new"),
        "eps": config.ratio("layer_norm_epsilon", 1e-5),
    }


def checkpoint_views(model: GPT, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """The model's `named_params` or `named_grads`, under the names and in the shapes of a checkpoint."""
    views = {
        "wte.weight": arrays["table.W"],
        "wpe.weight": arrays["positions.W"],
        "ln_f.weight": arrays["stack.final_norm.gamma"],
        "ln_f.bias": arrays["stack.final_norm.beta"],
    }
    for i in range(len(model.stack.blocks)):
        for theirs, (weight, bias) in BLOCK_NAMES.items():
            views[f"h.{i}.{theirs}.weight"] = arrays[f"stack.blocks.{i}.{weight}"]
            views[f"h.{i}.{theirs}.bias"] = arrays[f"stack.blocks.{i}.{bias}"]
    return views
