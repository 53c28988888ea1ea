"""Reads and writes a model folder's `config.json`, and helps to build the model that it describes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from fastseq.files import staging_for, write_json, writing_to
from fastseq.io import weight_files
from fastseq.io.hub import CONFIG as CONFIG
from fastseq.io.hub import OWN_FORMAT, read_json
from fastseq.models.bases.comparing import saved_weights
from fastseq.tokenizer.tokenizer import Tokenizer
from fastseq.training.checkpoints import CHECKPOINTS, WEIGHTS

VERSION = 1
TOKENIZER = "tokenizer.json"
CANNOT_DESCRIBE = "a model folder cannot describe"
FINGERPRINT = "tokenizer_sha256"  # the config key of the tokenizer's hash
MAX_WEIGHTS = 3_000_000_000
Model = TypeVar("Model")


def describe_run(folder: Path, task: str, config: Mapping[str, Any], tokenizer: Tokenizer, is_new: bool = True) -> None:
    """Writes the config and the tokenizer. The config goes first, because it identifies the files as a run's."""
    full_config = {
        "format": OWN_FORMAT,
        "version": VERSION,
        "task": task,
        **config,
        FINGERPRINT: tokenizer._fingerprint(),
    }
    write_json(folder / CONFIG, full_config)
    if is_new:
        tokenizer.save(folder / TOKENIZER)


def save_model(folder: Path, task: str, config: Mapping[str, Any], model: Any, tokenizer: Tokenizer) -> None:
    """Saves a model outside a run. It may overwrite another such folder, but not a run or a transformers checkpoint."""
    with writing_to(folder):
        found = read_json(folder / CONFIG) if (folder / CONFIG).exists() else {}
        is_taken = any((folder / name).exists() for name in (CONFIG, TOKENIZER, WEIGHTS, CHECKPOINTS))
        if is_taken and (found.get("format") != OWN_FORMAT or "training" in found):
            raise FileExistsError(
                f"{folder} holds a run or a checkpoint, which would be overwritten; choose another folder"
            )
        with staging_for(folder) as staging:
            describe_run(staging, task, config, tokenizer)
            weight_files.save(staging / WEIGHTS, saved_weights(model))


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


def load_tokenizer(folder: Path, config: Mapping[str, Any], with_weights: bool = True) -> Tokenizer:
    for name in TOKENIZER, *[WEIGHTS] * with_weights:
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{folder} has no {name}: it is damaged, or it has not saved a checkpoint yet")
    tokenizer = Tokenizer.load(folder / TOKENIZER)
    if FINGERPRINT in config:
        matches = config[FINGERPRINT] == tokenizer._fingerprint()
    else:  # the first release stored only the vocabulary size, and a pretrained embedding matrix may be larger
        is_learned = config["text"].get("tokenizer") != "pretrained"
        matches = not is_learned or config.get("vocab_size", len(tokenizer)) == len(tokenizer)
    if not matches:
        raise ValueError(f"{folder / TOKENIZER} is not the tokenizer that this model was trained with")
    return tokenizer


@contextmanager
def trusting_config(folder: Path) -> Iterator[int]:
    """Reports errors in building the model as damage to the folder. Yields the most weights its file can hold."""
    try:
        yield 2 * (folder / WEIGHTS).stat().st_size  # a weight takes at least four bits
    except (TypeError, ValueError) as error:
        raise ValueError(f"{folder} is damaged: {CONFIG} is wrong, or {WEIGHTS} is cut short: {error}") from None


def seeded_model(make: Callable[[], Model], seed: int, weights: int, max_weights: int) -> Model:
    """Builds a model with a seeded RNG, after checking that its size is within the limit."""
    if weights > max_weights:
        raise ValueError(f"the model would have over {weights:,} weights, but there is room for {max_weights:,}")
    with seeded(seed):
        return make()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds NumPy's global RNG inside the block, and restores the RNG state afterwards."""
    state = np.random.get_state()
    np.random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(state)
