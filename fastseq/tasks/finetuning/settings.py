"""The settings of a fine-tuning run, and the defaults that depend on the size of the model and the data."""

import math
from collections.abc import Mapping
from typing import Any, Literal, get_args

from fastseq import checks
from fastseq.generation.decoding import LONGEST
from fastseq.training.settings import PLAN, Settings, changed

Method = Literal["lora", "full"]
METHODS: tuple[Method, ...] = get_args(Method)
# A value of None is chosen automatically for each run.
FOR_DECODERS: Settings = {
    "data": {"max_length": None, "batch_size": None, "batch_tokens": 1024, "chat": False, "special": False},
    "model": {"method": "lora", "rank": 8, "alpha": None, "dropout": 0.0, "recompute": False, "weights": "float32"},
    "optimizer": {"lr": None, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.01, "eps": 1e-8},
    "training": PLAN
    | {"schedule": "linear", "warmup_steps": None, "max_grad": 1.0, "checkpoint_every": None, "log_every": 10},
}
FOR_ENCODERS: Settings = FOR_DECODERS | {
    "data": {
        "max_length": None,
        "batch_size": None,
        "batch_tokens": 2048,
        "text_column": None,
        "label_column": None,
    },
    "model": FOR_DECODERS["model"] | {"method": "full"},
    "training": FOR_DECODERS["training"] | {"log_every": 50},
}
FOR_TEXT_TO_TEXT: Settings = FOR_DECODERS | {
    "data": {"max_length": 512, "batch_size": None, "batch_tokens": 1024, "prefix": None, "special": False},
}
FOR_IMAGES: Settings = FOR_DECODERS | {"data": {"batch_size": None}}
DEFAULT_MAX_LENGTH = 2048  # tokens per example
MIN_BATCHES = 16  # per epoch, if there are enough examples
MIN_STEPS, MAX_EPOCHS = 150, 12  # a small dataset is trained for more epochs
WARMUP_SHARE = 0.06
# Larger models get lower learning rates. Full fine-tuning uses 3e-4 for MiniLM and 5e-5 for BERT, and LoRA uses 1e-3
# for SmolLM2-135M.
MAX_FULL_LR, BASE_WIDTH_TIMES_DEPTH, LR_EXPONENT = 3e-4, 384 * 6, 1.3
LORA_LR_TIMES_WIDTH, MAX_LORA_LR = 0.576, 2e-3


def given_settings(defaults: Settings, changes: Mapping[str, Any]) -> Settings:
    settings = changed(defaults, changes)
    model = settings["model"]
    if checks.choice("method", model["method"], METHODS) == "full":
        if model["weights"] != "float32":
            raise ValueError("quantised weights cannot train, so they need the method 'lora' (--method lora)")
        for key in {"rank", "alpha", "dropout"} & set(changes.get("model", {})):
            raise ValueError(f"{key} is for the method 'lora', but the method is 'full'")
    if callable(settings["training"]["schedule"]):
        raise TypeError("a run's folder cannot store a function, so schedule must be a name; fit takes a function")
    return settings


def _choose(section: dict[str, Any], **values: Any) -> None:
    section |= {key: value for key, value in values.items() if section[key] is None}


def choose_learning_rate(settings: Settings, architecture: Mapping[str, Any]) -> None:
    width = checks.whole_number("the d_model of the model's config", architecture.get("d_model"), 1)
    if settings["model"]["method"] == "lora":
        lr = min(LORA_LR_TIMES_WIDTH / width, MAX_LORA_LR)
    else:
        lr = MAX_FULL_LR * min(BASE_WIDTH_TIMES_DEPTH / (width * architecture.get("n_layers", 1)), 1) ** LR_EXPONENT
    _choose(settings["optimizer"], lr=float(f"{lr:.2g}"))
    _choose(settings["model"], alpha=2 * checks.whole_number("rank", settings["model"]["rank"], 1))


def choose_for_model(settings: Settings, architecture: Mapping[str, Any], max_len: int | None) -> None:
    max_len = max_len or LONGEST  # a model may have no limit
    choose_learning_rate(settings, architecture)
    _choose(settings["data"], max_length=min(max_len, DEFAULT_MAX_LENGTH))
    checks.whole_number("max_length", settings["data"]["max_length"], 4, max_len)


def choose_batch_size(settings: Settings, examples: int, limit: int) -> None:
    _choose(settings["data"], batch_size=min(max(examples // MIN_BATCHES, 4), limit))


def choose_plan(settings: Settings, batches: int, valid_batches: int, epochs: int, ranks: int) -> None:
    training = settings["training"]
    steps_in_epoch = math.ceil(batches / (checks.whole_number("accumulate", training["accumulate"], 1) * ranks))
    if training["max_epochs"] is None:
        epochs = min(max(epochs, math.ceil(MIN_STEPS / steps_in_epoch)), MAX_EPOCHS)
        _choose(training, max_steps=epochs * steps_in_epoch)
    if training["max_steps"] is None:
        steps = checks.whole_number("max_epochs", training["max_epochs"], 1) * steps_in_epoch
    else:
        steps = checks.whole_number("max_steps", training["max_steps"], 1)
    # A validation batch costs less than half a step, so validation takes at most a tenth of the time.
    every = max(math.ceil(steps_in_epoch / math.ceil(steps_in_epoch / 200)), 4 * valid_batches // ranks)
    _choose(training, warmup_steps=min(round(WARMUP_SHARE * steps), 200), checkpoint_every=every)
