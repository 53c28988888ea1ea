"""The settings of a fine-tuning run. A value of None is chosen for each run, by the size of the model and the data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from fastseq import checks
from fastseq.checks import Checked, Ratio, Size
from fastseq.data.lines import checked_lines
from fastseq.training.settings import PLAN
from fastseq.weights.quantizing import Weights

Method = Literal["lora", "full"]
METHODS: tuple[Method, ...] = get_args(Method)
TaskName = Literal[
    "chat", "completion", "text", "preference",
    "classification", "multi-label", "regression", "reranking", "tagging", "embedding",
    "transcription",
]  # fmt: skip
TASK_NAMES: tuple[TaskName, ...] = get_args(TaskName)
TRAINING = PLAN | {"schedule": "linear", "warmup_steps": None, "max_grad": 1.0, "checkpoint_every": None}
MIN_STEPS, MAX_EPOCHS = 150, 12  # a small dataset is trained for more epochs
WARMUP_SHARE = 0.06
# Larger models get lower learning rates. Full fine-tuning uses 3e-4 for MiniLM and 5e-5 for BERT, and LoRA uses 1e-3
# for SmolLM2-135M.
MAX_FULL_LR, BASE_WIDTH_TIMES_DEPTH, LR_EXPONENT = 3e-4, 384 * 6, 1.3
LORA_LR_TIMES_WIDTH, MAX_LORA_LR = 0.576, 2e-3


@dataclass(kw_only=True)
class DataSettings(Checked):
    """The [data] section. Each job has some of these fields."""

    task: TaskName | None = None  # only if the user has named it
    max_length: Size | None = None
    batch_size: Size | None = None
    batch_tokens: Size = 1024
    chat: bool = False
    special: bool | None = None
    prefix: str | None = None
    text_column: str | None = None
    label_column: str | None = None
    pair_column: str | None = None
    tag_names: list[str] | None = None
    language: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tag_names is not None:
            self.tag_names = checked_lines("tag_names", self.tag_names)


@dataclass(kw_only=True)
class TuningSettings(Checked):
    """The [model] section."""

    method: Method = "lora"
    rank: Size = 8
    alpha: float | None = None
    dropout: Ratio = 0.0
    recompute: bool = False
    weights: Weights | None = None  # by default, a base that is stored in bfloat16 stays so
    beta: float = 0.1  # only for DPO
    scale: float = 20.0  # only for embeddings

    def __post_init__(self) -> None:
        super().__post_init__()
        self.alpha = 2 * self.rank if self.alpha is None else self.alpha
        if checks.choice("method", self.method, METHODS) == "full" and self.weights not in (None, "float32"):
            raise ValueError(f"{self.weights} weights cannot train, so they need the method 'lora' (--method lora)")

    def learning_rate(self, architecture: Mapping[str, Any], factor: float) -> float:
        width = checks.whole_number("the d_model of the model's config", architecture.get("d_model"), 1)
        if self.method == "lora":
            lr = min(LORA_LR_TIMES_WIDTH / width, MAX_LORA_LR)
        else:
            lr = MAX_FULL_LR * min(BASE_WIDTH_TIMES_DEPTH / (width * architecture.get("n_layers", 1)), 1) ** LR_EXPONENT
        return float(f"{factor * lr:.2g}")


def choose(section: dict[str, Any], **values: object) -> None:
    section |= {key: value for key, value in values.items() if section[key] is None}


def choose_plan(training: dict[str, Any], batches: int, valid_batches: int, epochs: int, ranks: int) -> None:
    steps_in_epoch = math.ceil(batches / (checks.whole_number("accumulate", training["accumulate"], 1) * ranks))
    if training["max_epochs"] is None:
        epochs = min(max(epochs, math.ceil(MIN_STEPS / steps_in_epoch)), MAX_EPOCHS)
        choose(training, max_steps=epochs * steps_in_epoch)
    if training["max_steps"] is None:
        steps = checks.whole_number("max_epochs", training["max_epochs"], 1) * steps_in_epoch
    else:
        steps = checks.whole_number("max_steps", training["max_steps"], 1)
    # A validation batch costs less than half a step, so validation takes at most a tenth of the time.
    every = max(math.ceil(steps_in_epoch / math.ceil(steps_in_epoch / 200)), 4 * valid_batches // ranks)
    choose(training, warmup_steps=min(round(WARMUP_SHARE * steps), 200), checkpoint_every=every)
