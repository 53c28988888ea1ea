"""A model folder: its `config.json`, and the making of the model that it describes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from fastseq.backends.devices import to_cpu
from fastseq.files import staging_for, write_json, writing_to
from fastseq.io import weight_files
from fastseq.io.hub import CONFIG as CONFIG
from fastseq.io.hub import OWN_FORMAT, read_json
from fastseq.layers.protocol.comparing import weights_by_path
from fastseq.tokenizer.tokenizer import Tokenizer
from fastseq.training.checkpoints import CHECKPOINTS, WEIGHTS

VERSION = 1
TOKENIZER = "tokenizer.json"
CANNOT_DESCRIBE = "a model folder cannot describe"
FINGERPRINT = "tokenizer_sha256"  # its key in the config
MOST_WEIGHTS = 3_000_000_000
Model = TypeVar("Model")


def describe_run(folder: Path, task: str, config: Mapping[str, Any], tokenizer: Tokenizer, is_new: bool = True) -> None:
    """Writes what goes with the weights. The config comes first, since it marks the files as a run's."""
    whole = {"format": OWN_FORMAT, "version": VERSION, "task": task, **config, FINGERPRINT: tokenizer._fingerprint()}
    write_json(folder / CONFIG, whole)
    if is_new:
        tokenizer.save(folder / TOKENIZER)


def save_model(folder: Path, task: str, config: Mapping[str, Any], model: Any, tokenizer: Tokenizer) -> None:
    """A folder that no run made. It may replace another such, but not a run or a checkpoint of transformers."""
    with writing_to(folder):
        found = read_json(folder / CONFIG) if (folder / CONFIG).exists() else {}
        is_taken = any((folder / name).exists() for name in (CONFIG, TOKENIZER, WEIGHTS, CHECKPOINTS))
        if is_taken and (found.get("format") != OWN_FORMAT or "training" in found):
            raise FileExistsError(
                f"{folder} holds a run or a checkpoint, which would be overwritten; choose another folder"
            )
        with staging_for(folder) as staging:
            describe_run(staging, task, config, tokenizer)
            weight_files.save(staging / WEIGHTS, [to_cpu(weight) for weight in weights_by_path(model).values()])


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
            raise FileNotFoundError(f"{folder} has no {name}: it is damaged, or its first checkpoint is yet to come")
    tokenizer = Tokenizer.load(folder / TOKENIZER)
    if FINGERPRINT in config:
        is_its_own = config[FINGERPRINT] == tokenizer._fingerprint()
    else:  # the first release kept only the size, which a checkpoint's table may exceed
        is_learned = config["text"].get("tokenizer") != "pretrained"
        is_its_own = not is_learned or config.get("vocab_size", len(tokenizer)) == len(tokenizer)
    if not is_its_own:
        raise ValueError(f"{folder / TOKENIZER} is not the tokenizer that this model was trained with")
    return tokenizer


@contextmanager
def trusting_config(folder: Path) -> Iterator[int]:
    """Blames the folder for any error in making its model. Gives the most weights that its file can hold."""
    try:
        yield 2 * (folder / WEIGHTS).stat().st_size  # at four bits each
    except (TypeError, ValueError) as error:
        raise ValueError(f"{folder} is damaged: {CONFIG} is wrong, or {WEIGHTS} is cut short: {error}") from None


def seeded_model(make: Callable[[], Model], seed: int, weights: int, most_weights: int) -> Model:
    """Checks the size before allocating."""
    if weights > most_weights:
        raise ValueError(f"the model would have over {weights:,} weights, but there is room for {most_weights:,}")
    with seeded(seed):
        return make()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Leaves NumPy's global stream as it was."""
    state = np.random.get_state()
    np.random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(state)
