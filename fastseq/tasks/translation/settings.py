"""The translation presets, and the function that builds a model from them."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from fastseq import checks
from fastseq.io.hub import MOST_LAYERS
from fastseq.models.transformer import Transformer
from fastseq.training.folder import MAX_WEIGHTS, seeded_model
from fastseq.training.settings import PLAN, Settings, changed, inherited

TASK, LONGEST_SENTENCE = "translation", 10_000

LAPTOP: Settings = {
    "text": {"tokenizer": "bpe", "vocab_size": 5000, "max_length": 256, "batch_tokens": 2000},
    "model": {
        "d_model": 192,
        "n_heads": 4,
        "n_layers": 3,
        "n_decoder_layers": 2,
        "d_ff": 512,
        "dropout": 0.1,
        "attention_dropout": 0.0,
        "label_smoothing": 0.1,
        "activation": "relu",
        "pre_norm": True,
        "rotary": False,
        "gated": False,
    },
    "optimizer": {"kind": "adamw", "lr": 0.003, "beta1": 0.9, "beta2": 0.98, "weight_decay": 0.1, "eps": 1e-8},
    "training": PLAN
    | {
        "max_steps": 3800,
        "schedule": "cosine",
        "warmup_steps": 400,
        "max_grad": 1.0,
        "checkpoint_every": 200,
        "patience": 8,
        "average": 3,
    },
}
# When you add a key to LAPTOP, add it here too, with the value that preserves the behaviour of runs saved without it.
ADDED: Settings = {"model": {"rotary": False, "gated": False}, "optimizer": {"kind": "adamw"}}
# Each preset lists only where it differs from LAPTOP.
PRESETS: dict[str, Settings] = {
    "laptop": {},
    "fast": {
        "model": {"d_ff": 352, "activation": "swish", "rotary": True, "gated": True},
        "optimizer": {"kind": "muon", "lr": 0.005},
        "training": {
            "max_steps": 1500,
            "schedule": "linear",
            "warmup_steps": 100,
            "checkpoint_every": 250,
            "average": 1,
        },
    },
    "tiny": {
        "text": {"vocab_size": 1000, "batch_tokens": 1000},
        "model": {"d_model": 64, "n_layers": 2, "d_ff": 128},
        "optimizer": {"lr": 0.005},
        "training": {"max_steps": 1000, "warmup_steps": 100},
    },
    "transformer-tiny": {  # the Multi30k baseline of LividWo/Revisit-MMT, on a shorter schedule
        "text": {"vocab_size": 10000, "batch_tokens": 3000},
        "model": {"d_model": 128, "n_layers": 4, "n_decoder_layers": 4, "d_ff": 256, "dropout": 0.2, "pre_norm": False},
        "optimizer": {"lr": 0.004},
        "training": {"max_steps": 9000, "warmup_steps": 1200, "checkpoint_every": 200, "patience": None, "average": 10},
    },
    "finetune": {
        "optimizer": {"lr": 0.0005},
        "training": {"max_steps": 1000, "warmup_steps": 50, "checkpoint_every": 50, "patience": 4},
    },
    "base": {
        "text": {"vocab_size": 37000, "batch_tokens": 3125},
        "model": {
            "d_model": 512,
            "n_heads": 8,
            "n_layers": 6,
            "n_decoder_layers": 6,
            "d_ff": 2048,
            "dropout": 0.1,
            "pre_norm": False,
        },
        "optimizer": {"lr": 0.0007, "weight_decay": 0.0, "eps": 1e-9},
        "training": {
            "max_steps": 100000,
            "schedule": "inverse_sqrt",
            "warmup_steps": 4000,
            "accumulate": 8,
            "checkpoint_every": 1500,
            "average": 5,
        },
    },
}


def preset_settings(preset: str, changes: Mapping[str, Any], initial: Settings | None = None) -> Settings:
    """Returns a preset's settings for a new model, or for the model whose settings are `initial`."""
    settings = changed(LAPTOP, PRESETS[checks.choice("preset", preset, list(PRESETS))])
    if initial is None and preset == "finetune":
        raise ValueError("the preset 'finetune' needs a model to start from (--init)")
    return settings if initial is None else inherited(settings, initial, changes)


def checked_max_length(text: Mapping[str, Any]) -> int:
    return checks.whole_number("max_length", text.get("max_length"), 1, LONGEST_SENTENCE)


def build_model(vocab_size: int, options: Mapping[str, Any], seed: int, max_weights: int = MAX_WEIGHTS) -> Transformer:
    D, F = (checks.whole_number(name, options.get(name), 1) for name in ("d_model", "d_ff"))
    encoders, decoders = (
        checks.whole_number(name, options.get(name), 1, MOST_LAYERS) for name in ("n_layers", "n_decoder_layers")
    )
    linear_layers = 3 if options.get("gated") else 2
    weights = vocab_size * D + (encoders + decoders) * (4 * D * D + linear_layers * D * F) + decoders * 4 * D * D
    return seeded_model(partial(Transformer, vocab_size, **options), seed, weights, max_weights)
