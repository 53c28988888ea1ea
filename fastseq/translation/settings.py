"""The presets, and the TOML file that changes them."""

import tomllib
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from fastseq import checks
from fastseq.files import StrPath
from fastseq.training.plan import TrainingPlan

Settings = dict[str, dict[str, Any]]  # by section
LIMITS = "max_steps", "max_epochs", "max_minutes", "patience"  # may change on resuming
SHORTEST_RUN = 5  # in warm-ups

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
    },
    "optimizer": {"lr": 0.003, "beta1": 0.9, "beta2": 0.98, "weight_decay": 0.1, "eps": 1e-8},
    "training": {field.name: field.default for field in fields(TrainingPlan)}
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
# As changes to LAPTOP.
PRESETS: dict[str, Settings] = {
    "laptop": {},
    "tiny": {
        "text": {"vocab_size": 1000, "batch_tokens": 1000},
        "model": {"d_model": 64, "n_layers": 2, "d_ff": 128},
        "optimizer": {"lr": 0.005},
        "training": {"max_steps": 1000, "warmup_steps": 100},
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


def read_settings(path: StrPath) -> Settings:
    try:
        return tomllib.loads(Path(path).read_text("utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} cannot be read as TOML in UTF-8: {error}") from None


def changed(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    if not isinstance(changes, Mapping):
        raise TypeError(f"settings must be a dict of sections, not {type(changes).__name__}")
    for section, values in changes.items():
        if section not in settings or not isinstance(values, Mapping):
            raise ValueError(
                f"{section!r} is not a section of the settings, which are {', '.join(f'[{s}]' for s in settings)}"
            )
        if unknown := [key for key in values if key not in settings[section]]:
            raise ValueError(f"[{section}] has no setting {unknown[0]!r}; it has {', '.join(settings[section])}")
    result = {section: values | dict(changes.get(section, {})) for section, values in settings.items()}
    for key in *LIMITS, "max_grad":
        if result["training"][key] is False:  # TOML has no None
            result["training"][key] = None
    return result


def resolve(preset: str, changes: Mapping[str, Any]) -> Settings:
    settings = changed(changed(LAPTOP, PRESETS[checks.choice("preset", preset, list(PRESETS))]), changes)
    training, given = settings["training"], changes.get("training", {})
    if "max_epochs" in given and "max_steps" not in given:
        training["max_steps"] = None
    TrainingPlan(**training)
    if training["max_steps"] is not None and "warmup_steps" not in given:
        training["warmup_steps"] = min(training["warmup_steps"], training["max_steps"] // SHORTEST_RUN)
    return settings


def resumed(saved: Settings, preset: str | None, changes: Mapping[str, Any]) -> Settings:
    """A run's own settings with new limits. Anything else that is given has to agree with them."""
    settings = changed(saved, changes)
    wanted = settings if preset is None else resolve(preset, changes)
    for section, values in saved.items():
        for key, value in values.items():
            follows_limits = key in LIMITS or (key == "warmup_steps" and key not in changes.get("training", {}))
            if wanted[section][key] != value and not follows_limits:
                raise ValueError(f"the run has {key} = {value!r}, and cannot be resumed with {wanted[section][key]!r}")
    return settings
