"""Builds a model from the `[model]` settings, and derives those settings from a model."""

from collections.abc import Callable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

from fastseq import checks
from fastseq.book.models.rnnlm import BetterRnnlm
from fastseq.io.hub import MOST_LAYERS
from fastseq.models.bases.config import block_weights
from fastseq.models.gpt import GPT
from fastseq.models.llama import Llama
from fastseq.models.transformer_xl import TransformerXL
from fastseq.training.folder import MAX_WEIGHTS, seeded_model

TASK = "language modelling"
LONGEST_CONTEXT, MAX_BATCH_TOKENS = 100_000, 10_000_000
Model = Any
Options = Mapping[str, Any]


def _size(options: Options, key: str, low: int = 1, high: float = float("inf")) -> int:
    return checks.whole_number(key, options[key], low, high)


def _gpt_weights(options: Options) -> int:
    return _size(options, "max_len", 0, LONGEST_CONTEXT) * options["d_model"] + block_weights(options)


def _xl_weights(options: Options) -> int:
    _size(options, "mem_len", 0, LONGEST_CONTEXT)
    return block_weights(options)


def _lstm(vocab_size: int, d_model: int, dropout: float, init_std: float | None = None) -> BetterRnnlm:
    model = BetterRnnlm(vocab_size, d_model, d_model, checks.number("dropout", dropout, 0, 1, below_high=True))
    embedding = model.layers[0].W
    embedding *= 200 / d_model**0.5  # at the book's scale of 0.01, Adam stalls at predicting word frequencies
    return model


class Architecture(NamedTuple):
    kind: Any  # the model's class
    keys: tuple[str, ...]  # the names of its settings
    weights: Callable[[Options], int]  # checks the sizes, and estimates the non-embedding weights
    make: Callable[..., Any] | None = None  # builds the model, if its constructor is not enough
    own_defaults: Options = MappingProxyType({})  # these override a preset's values
    renamed: Mapping[str, str] = MappingProxyType({})  # settings that the constructor names differently


_BLOCKS = "d_model", "n_heads", "n_layers", "d_ff", "dropout", "attention_dropout", "activation"
_OF_LLAMA = "n_kv_heads", "head_width", "rope_base", "rope_scaling", "tied", "attention_bias", "mlp_bias", "model_type"
ARCHITECTURES = {
    "gpt": Architecture(GPT, (*_BLOCKS, "max_len", "embedding_dropout", "eps"), _gpt_weights),
    "llama": Architecture(
        Llama,
        (*_BLOCKS, "max_len", "eps", *_OF_LLAMA),
        partial(block_weights, matrices=3),
        own_defaults={"activation": "swish"},
    ),
    "xl": Architecture(TransformerXL, (*_BLOCKS, "mem_len", "pre_norm"), _xl_weights),
    "lstm": Architecture(
        BetterRnnlm,
        ("d_model", "dropout"),
        lambda options: 16 * _size(options, "d_model") ** 2,
        _lstm,
        renamed={"d_model": "hidden_size", "dropout": "dropout_ratio"},
    ),
}


def build_model(settings: Options, vocab_size: Any, seed: int, max_weights: int = MAX_WEIGHTS, **extra: Any) -> Model:
    """Builds the model that the settings describe. `extra` is passed to a Transformer's constructor."""
    arch = ARCHITECTURES[checks.choice("arch", settings["model"].get("arch"), list(ARCHITECTURES))]
    given = {key: settings["model"].get(key) for key in arch.keys}
    V = checks.whole_number("vocab_size", vocab_size, 1)
    if given.get("max_len", 0) is None:
        given["max_len"] = checks.whole_number("time_size", settings["text"].get("time_size"), 1, LONGEST_CONTEXT)
    checks.whole_number("n_layers", given.get("n_layers", 1), 1, MOST_LAYERS)
    weights = V * _size(given, "d_model") + arch.weights(given)
    return seeded_model(partial(arch.make or arch.kind, V, **given, **extra), seed, weights, max_weights)


def model_settings(model: Model) -> dict[str, Any]:
    """Returns the [model] section that describes the model."""
    for name, arch in ARCHITECTURES.items():
        if isinstance(model, arch.kind):
            options = model.architecture()
            return {"arch": name} | {key: options[arch.renamed.get(key, key)] for key in arch.keys}
    kinds = ", ".join(arch.kind.__name__ for arch in ARCHITECTURES.values())
    raise ValueError(f"a model folder can describe only {kinds}, not a {type(model).__name__}; use save_params")


def batch_shape(text: Options, model: Model) -> tuple[int, int]:
    """Checks and returns `batch_size` and `time_size`."""
    steps = checks.whole_number("time_size", text.get("time_size"), 1, LONGEST_CONTEXT)
    if model.max_len is not None and steps > model.max_len:
        raise ValueError(f"time_size is {steps:,}, but the model's max_len is {model.max_len:,}")
    return checks.whole_number("batch_size", text.get("batch_size"), 1, MAX_BATCH_TOKENS // steps), steps
