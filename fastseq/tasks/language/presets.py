"""The settings of `train lm`, and its presets."""

from dataclasses import asdict, dataclass

from fastseq import checks
from fastseq.checks import Checked, Size
from fastseq.training.settings import PLAN, OptimizerSettings, Settings

ARCHITECTURES = "gpt", "llama", "xl", "lstm"
LONGEST_CONTEXT, MAX_BATCH_TOKENS = 100_000, 10_000_000


@dataclass(kw_only=True)
class TextSettings(Checked):
    tokenizer: str = "bpe"
    vocab_size: int = 4000
    batch_size: Size = 16
    time_size: Size = 128
    special: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.whole_number("time_size", self.time_size, 1, LONGEST_CONTEXT)
        checks.whole_number("batch_size", self.batch_size, 1, MAX_BATCH_TOKENS // self.time_size)


# [model] holds the settings of every architecture, and each architecture reads only its own.
LAPTOP: Settings = {
    "text": asdict(TextSettings()),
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
        "window": None,
        "layer_types": None,
        "tied": True,
        "attention_bias": False,
        "mlp_bias": False,
        "model_type": "llama",
    },
    "optimizer": asdict(OptimizerSettings(lr=0.002)),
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
# Each preset lists only where it differs from LAPTOP.
PRESETS: dict[str, Settings] = {
    "laptop": LAPTOP,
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
