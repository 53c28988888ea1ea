from collections.abc import Mapping
from typing import Any

from fastseq import checks
from fastseq.tasks.language.architectures import ARCHITECTURES
from fastseq.training.settings import PLAN, Settings, changed, inherited

# [model] holds the settings of every architecture, and each architecture reads only its own.
LAPTOP: Settings = {
    "text": {"tokenizer": "bpe", "vocab_size": 4000, "batch_size": 16, "time_size": 128, "special": False},
    "model": {
        "arch": "gpt",
        "d_model": 192,
        "n_heads": 4,
        "n_layers": 4,
        "d_ff": 768,
        "dropout": 0.1,
        "attention_dropout": 0.0,
        "activation": "gelu_tanh",
        "max_len": None,  # defaults to time_size
        "embedding_dropout": None,  # defaults to dropout
        "eps": 1e-5,
        "mem_len": 128,
        "pre_norm": True,
        "n_kv_heads": None,  # defaults to n_heads
        "head_width": None,  # defaults to d_model / n_heads
        "rope_base": 10000.0,
        "rope_scaling": None,
        "tied": True,
        "attention_bias": False,
        "mlp_bias": False,
        "model_type": "llama",
    },
    "optimizer": {"kind": "adamw", "lr": 0.002, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.1, "eps": 1e-8},
    "training": PLAN
    | {
        "max_steps": 2000,
        "schedule": "cosine",
        "warmup_steps": 100,
        "max_grad": 1.0,
        "checkpoint_every": 100,
        "patience": 4,
        "average": 3,
    },
}
# When you add a key to LAPTOP, add it here too, with the value that preserves the behaviour of runs saved without it.
ADDED: Settings = {"text": {"special": False}, "model": {"pre_norm": True}, "optimizer": {"kind": "adamw"}}
# Each preset lists only where it differs from LAPTOP.
PRESETS: dict[str, Settings] = {
    "laptop": {},
    "char": {
        "text": {"tokenizer": "char", "vocab_size": 20000, "batch_size": 12, "time_size": 64},
        "model": {"d_model": 128, "d_ff": 512, "dropout": 0.0, "mem_len": 64},
        "optimizer": {"lr": 0.003},
        "training": {"checkpoint_every": 500, "average": 1},
    },
    "fast": {
        "text": {"tokenizer": "char", "vocab_size": 20000, "batch_size": 12, "time_size": 64},
        "model": {
            "arch": "llama",
            "model_type": "qwen3",
            "d_model": 128,
            "n_layers": 2,
            "d_ff": 344,
            "dropout": 0.0,
            "mem_len": 64,
        },
        "optimizer": {"kind": "muon", "lr": 0.008},
        "training": {
            "max_steps": 1300,
            "schedule": "linear",
            "warmup_steps": 30,
            "checkpoint_every": 650,
            "average": 1,
        },
    },
    "word": {
        "text": {"tokenizer": "word", "vocab_size": 20000, "batch_size": 32, "time_size": 64},
        "model": {"n_layers": 3, "dropout": 0.2, "activation": "relu", "mem_len": 64},
        "optimizer": {"weight_decay": 0.2},
        "training": {"max_steps": 4000, "warmup_steps": 200, "checkpoint_every": 400},
    },
    "finetune": {
        "text": {"batch_size": 4},
        "optimizer": {"lr": 0.0001, "weight_decay": 0.01},
        "training": {"max_steps": 200, "warmup_steps": 20, "average": 1},
    },
}


def preset_settings(preset: str, changes: Mapping[str, Any], initial: Settings | None = None) -> Settings:
    """Returns a preset for the architecture in `changes`, or for the model whose settings are `initial`."""
    settings = changed(LAPTOP, PRESETS[checks.choice("preset", preset, list(PRESETS))])
    if initial is None:
        if preset == "finetune":
            raise ValueError("the preset 'finetune' needs a model to start from (--init)")
        name = checks.choice("arch", changed(settings, changes)["model"]["arch"], list(ARCHITECTURES))
        arch = ARCHITECTURES[name]
        return settings | {
            "model": {"arch": name, **{key: settings["model"][key] for key in arch.keys}, **arch.own_defaults}
        }
    if longest := initial["model"].get("max_len"):
        settings["text"]["time_size"] = min(settings["text"]["time_size"], longest)
    return inherited(settings, initial, changes)
