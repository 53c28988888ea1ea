"""From the `[model]` settings to a model."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from fastseq import checks
from fastseq.models.book.rnnlm import BetterRnnlm
from fastseq.models.gpt import GPT
from fastseq.models.transformer_xl import TransformerXL
from fastseq.training.folder import MOST_WEIGHTS, seeded_model
from fastseq.weights.hub import MOST_LAYERS

TASK = "language modelling"
LONGEST_CONTEXT, MOST_BATCH_TOKENS = 100_000, 10_000_000
Model = GPT | TransformerXL | BetterRnnlm

_BLOCKS = "d_model", "n_heads", "n_layers", "d_ff", "dropout", "attention_dropout", "activation"
# The settings of each architecture.
KEYS = {
    "gpt": (*_BLOCKS, "max_len", "embedding_dropout", "eps"),
    "xl": (*_BLOCKS, "mem_len"),
    "lstm": ("d_model", "dropout"),
}
DROPOUTS = "dropout", "attention_dropout", "embedding_dropout"


def build_model(
    settings: Mapping[str, Any], vocab_size: Any, seed: int, most_weights: int = MOST_WEIGHTS, **extra: Any
) -> Model:
    """`extra` goes to a Transformer's constructor."""
    arch = checks.choice("arch", settings["model"].get("arch"), list(KEYS))
    given = {key: settings["model"].get(key) for key in KEYS[arch]}
    V, D = checks.whole_number("vocab_size", vocab_size, 1), checks.whole_number("d_model", given["d_model"], 1)
    if arch == "gpt" and given["max_len"] is None:
        given["max_len"] = checks.whole_number("time_size", settings["text"].get("time_size"), 1, LONGEST_CONTEXT)
    if arch == "lstm":
        dropout = checks.number("dropout", given["dropout"], 0, 1, below_high=True)
        model = seeded_model(partial(BetterRnnlm, V, D, D, dropout), seed, V * D + 16 * D * D, most_weights)
        table = model.layers[0].W
        table *= 200 / D**0.5  # from the book's 0.01, on which Adam stalls at predicting word counts
        return model
    F = checks.whole_number("d_ff", given["d_ff"], 1)
    layers = checks.whole_number("n_layers", given["n_layers"], 1, MOST_LAYERS)
    context = "max_len" if arch == "gpt" else "mem_len"
    length = checks.whole_number(context, given[context], 0, LONGEST_CONTEXT)
    weights = (V + length * (arch == "gpt")) * D + layers * (4 * D * D + 2 * D * F)
    kind: Any = GPT if arch == "gpt" else TransformerXL
    return seeded_model(partial(kind, V, **given, **extra), seed, weights, most_weights)


def batch_shape(text: Mapping[str, Any], model: Model) -> tuple[int, int]:
    """The checked `batch_size` and `time_size`."""
    steps = checks.whole_number("time_size", text.get("time_size"), 1, LONGEST_CONTEXT)
    if model.max_len is not None and steps > model.max_len:
        raise ValueError(f"time_size is {steps:,}, but the model's max_len is {model.max_len:,}")
    return checks.whole_number("batch_size", text.get("batch_size"), 1, MOST_BATCH_TOKENS // steps), steps
