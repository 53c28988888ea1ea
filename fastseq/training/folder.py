"""A model folder: its `config.json`, and the making of the model that it describes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from fastseq.backends.devices import to_cpu
from fastseq.data.tokenizer import Tokenizer
from fastseq.files import claimed, write_json
from fastseq.layers.protocol.comparing import weights_by_path
from fastseq.training.checkpoints import CHECKPOINTS, LAST, WEIGHTS, check_folder
from fastseq.weights import weight_files
from fastseq.weights.hub import CONFIG as CONFIG
from fastseq.weights.hub import OWN_FORMAT, read_json

VERSION = 1
TOKENIZER = "tokenizer.json"
CANNOT_DESCRIBE = "a model folder cannot describe"
MOST_WEIGHTS = 1_000_000_000
Model = TypeVar("Model")


def describe_run(folder: Path, task: str, config: Mapping[str, Any], new_tokenizer: Tokenizer | None) -> None:
    """Writes what goes with the weights. The config comes last, since it marks the folder as a run."""
    folder.mkdir(parents=True, exist_ok=True)
    if new_tokenizer is not None:
        new_tokenizer.save(folder / TOKENIZER)
    whole = {"format": OWN_FORMAT, "version": VERSION, "task": task, **config}
    write_json(folder / CONFIG, whole)


def save_model(folder: Path, task: str, config: Mapping[str, Any], model: Any, tokenizer: Tokenizer) -> None:
    """A folder that no run made. It may replace another such, but not a run or a checkpoint of transformers."""
    found = read_json(folder / CONFIG) if (folder / CONFIG).exists() else {"format": OWN_FORMAT}
    if found.get("format") != OWN_FORMAT or "training" in found or (folder / CHECKPOINTS).exists():
        raise FileExistsError(
            f"{folder} holds a run or a checkpoint, which would be overwritten; choose another folder"
        )
    folder.mkdir(parents=True, exist_ok=True)
    with claimed(folder):
        weight_files.save(folder / WEIGHTS, [to_cpu(weight) for weight in weights_by_path(model).values()])
        describe_run(folder, task, config, tokenizer)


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
