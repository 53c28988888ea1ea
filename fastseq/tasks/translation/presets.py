"""The settings of `train translation`, and its presets."""

from dataclasses import asdict, dataclass

from fastseq import checks
from fastseq.checks import Checked, Size
from fastseq.tasks.translation.translator import LONGEST_SENTENCE
from fastseq.training.settings import PLAN, OptimizerSettings, Settings


@dataclass(kw_only=True)
class TextSettings(Checked):
    tokenizer: str = "bpe"
    vocab_size: int = 5000
    max_length: Size = 256
    batch_tokens: Size = 2000

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.whole_number("max_length", self.max_length, 1, LONGEST_SENTENCE)


LAPTOP: Settings = {
    "text": asdict(TextSettings()),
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
    "optimizer": asdict(OptimizerSettings(lr=0.003, beta2=0.98)),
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
# Each preset lists only where it differs from LAPTOP.
PRESETS: dict[str, Settings] = {
    "laptop": LAPTOP,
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
