"""GPT-2 keeps its weights as (inputs, outputs), with Q, K and V side by side, just as fastseq does."""

from typing import Any

from fastseq.files import StrPath
from fastseq.weights.checkpoint import Config, tensors_of
from fastseq.weights.hub import MOST_LAYERS

SUPPORTED: dict[str, list[Any]] = {
    "architectures": [None, ["GPT2LMHeadModel"], ["GPT2Model"]],
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
}
CAUSAL_MASKS = r"h\.\d+\.attn\.(masked_)?bias"


def load(kind: Any, name: StrPath) -> tuple[Any, dict[str, Any]]:
    """-> the model, and its constructor's arguments."""
    config = Config(name, "gpt2", SUPPORTED)
    V, D = config.size("vocab_size", 50257), config.size("n_embd", 768)
    options: dict[str, Any] = {
        "vocab_size": V,
        "d_model": D,
        "n_heads": config.size("n_head", 12),
        "n_layers": config.size("n_layer", 12, MOST_LAYERS),
        "d_ff": config.size("n_inner", 4 * D),
        "max_len": config.size("n_positions", 1024),
        "dropout": config.ratio("resid_pdrop", 0.1),
        "attention_dropout": config.ratio("attn_pdrop", 0.1),
        "embedding_dropout": config.ratio("embd_pdrop", 0.1),
        "activation": config.activation("activation_function", "gelu_new"),
        "eps": config.ratio("layer_norm_epsilon", 1e-5),
    }
    with tensors_of(name, "transformer.") as tensors:
        tensors.require("wte.weight", (V, D))
        tensors.require("wpe.weight", (options["max_len"], D))
        tensors.require(f"h.{options['n_layers'] - 1}.mlp.c_fc.weight", (D, options["d_ff"]))
        model = kind(**options, init_std=0)
        tensors.fill("wte.weight", model.params[0])
        tensors.fill("wpe.weight", model.params[1])
        for i, block in enumerate(model.stack.blocks):
            tensors.fill_layer(f"h.{i}.ln_1", *block.norms[0].params)
            tensors.fill_layer(f"h.{i}.attn.c_attn", *block.attention.params[:2])
            tensors.fill_layer(f"h.{i}.attn.c_proj", *block.attention.params[2:])
            tensors.fill_layer(f"h.{i}.ln_2", *block.norms[1].params)
            tensors.fill_layer(f"h.{i}.mlp.c_fc", *block.feed_forward.params[:2])
            tensors.fill_layer(f"h.{i}.mlp.c_proj", *block.feed_forward.params[2:])
        tensors.fill_layer("ln_f", *model.stack.final_norm.params)
        tensors.check_tie("lm_head.weight", model.params[0])
        tensors.finish(CAUSAL_MASKS)
    return model, options
