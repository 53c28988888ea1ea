"""A model folder: its `config.json`, and the making of the model that it describes."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from fastseq.data.tokenizer import Tokenizer
from fastseq.files import write_atomically
from fastseq.training.checkpoints import CHECKPOINTS, LAST, WEIGHTS, check_folder
from fastseq.weights.hub import OWN_FORMAT, read_json

VERSION = 1
CONFIG, TOKENIZER = "config.json", "tokenizer.json"
MOST_WEIGHTS = 1_000_000_000
Model = TypeVar("Model")


def describe_run(folder: Path, task: str, config: Mapping[str, Any], new_tokenizer: Tokenizer | None) -> None:
    """Writes what goes with the weights. The config comes last, since it marks the folder as a run."""
    folder.mkdir(parents=True, exist_ok=True)
    if new_tokenizer is not None:
        new_tokenizer.save(folder / TOKENIZER)
    whole = {"format": OWN_FORMAT, "version": VERSION, "task": task, **config}
    write_atomically(folder / CONFIG, json.dumps(whole, indent=2).encode() + b"\n")


def read_config(folder: Path, task: str) -> dict[str, Any]:
    path = folder / CONFIG
    if not path.is_file():
        raise FileNotFoundError(f"{folder} is not a model folder: it has no {CONFIG}")
    config = read_json(path)
    if config.get("format") != OWN_FORMAT:
        raise ValueError(f"{path} was not written by fastseq")
    if config.get("version") != VERSION:
        raise ValueError(f"{path} has format version {config.get('version')}, which needs a newer fastseq")
    if config.get("task") != task:
        raise ValueError(f"{path} describes a model for {config.get('task')}, not for {task}")
    for section in "text", "model":
        if not isinstance(config.get(section), dict):
            raise ValueError(f"{path} is damaged: it lacks {section!r}")
    return config


def config_to_resume(out: Path, task: str, resume: bool, say: Callable[[str], None]) -> dict[str, Any] | None:
    """That of the run in `out`, if there is one. Refuses to go on if that would overwrite it."""
    check_folder(out, resume, (CONFIG, TOKENIZER))
    if any((out / name).exists() for name in (CONFIG, WEIGHTS, CHECKPOINTS)):
        config = read_config(out, task)
        if not (out / CHECKPOINTS / LAST).exists():
            say(f"the run in {out} has no checkpoint yet, so it starts from the first step")
        return config
    if resume:
        say(f"{out} holds no run to resume, so a new one begins")
    return None


def check_same_text(out: Path, saved: Mapping[str, Any] | None, checksums: Mapping[str, str]) -> None:
    if saved is not None and saved.get("data") != checksums:
        raise ValueError(f"the run in {out} was trained or validated on other text, so it cannot be resumed with this")


def load_tokenizer(folder: Path) -> Tokenizer:
    """Once the folder is known to have weights too."""
    for name in TOKENIZER, WEIGHTS:
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{folder} has no {name}: it is damaged, or its first checkpoint is yet to come")
    return Tokenizer.load(folder / TOKENIZER)


@contextmanager
def trusting_config(folder: Path) -> Iterator[int]:
    """Blames the folder for any error in making its model. Gives the most weights that its file can hold."""
    try:
        yield (folder / WEIGHTS).stat().st_size
    except (TypeError, ValueError) as error:
        raise ValueError(f"{folder} is damaged: {CONFIG} is wrong, or {WEIGHTS} is cut short: {error}") from None


def seeded_model(make: Callable[[], Model], seed: int, weights: int, most_weights: int) -> Model:
    """Checks the size before allocating, and leaves NumPy's global stream as it was."""
    if weights > most_weights:
        raise ValueError(f"the model would have over {weights:,} weights, but there is room for {most_weights:,}")
    state = np.random.get_state()
    np.random.seed(seed)
    try:
        return make()
    finally:
        np.random.set_state(state)
