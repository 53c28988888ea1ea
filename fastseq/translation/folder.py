"""A model folder's `config.json`, and the model that it describes."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fastseq import checks
from fastseq.files import write_atomically
from fastseq.models.transformer import Transformer

FORMAT, VERSION = "fastseq-model", 1
CONFIG, TOKENIZER = "config.json", "tokenizer.json"
MOST_WEIGHTS, MOST_LAYERS, LONGEST_SENTENCE = 1_000_000_000, 1000, 10_000


def write_config(folder: Path, config: Mapping[str, Any]) -> None:
    whole = {"format": FORMAT, "version": VERSION, "task": "translation", **config}
    write_atomically(folder / CONFIG, json.dumps(whole, indent=2).encode() + b"\n")


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / CONFIG
    if not path.is_file():
        raise FileNotFoundError(f"{folder} is not a model folder: it has no {CONFIG}")
    try:
        config = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if not isinstance(config, dict) or config.get("format") != FORMAT:
        raise ValueError(f"{path} was not written by fastseq")
    if config.get("version") != VERSION:
        raise ValueError(f"{path} has format version {config.get('version')}, which needs a newer fastseq")
    if config.get("task") != "translation":
        raise ValueError(f"{path} describes a model for {config.get('task')}, not for translation")
    for section in "text", "model":
        if not isinstance(config.get(section), dict):
            raise ValueError(f"{path} is damaged: it lacks {section!r}")
    return config


def checked_max_length(text: Mapping[str, Any]) -> int:
    return checks.whole_number("max_length", text.get("max_length"), 1, LONGEST_SENTENCE)


def build_model(
    vocab_size: int, options: Mapping[str, Any], seed: int, most_weights: int = MOST_WEIGHTS
) -> Transformer:
    """Checks the size before allocating, and leaves NumPy's global stream as it was."""
    D, F = (checks.whole_number(name, options.get(name), 1) for name in ("d_model", "d_ff"))
    encoders, decoders = (
        checks.whole_number(name, options.get(name), 1, MOST_LAYERS) for name in ("n_layers", "n_decoder_layers")
    )
    weights = vocab_size * D + (encoders + decoders) * (4 * D * D + 2 * D * F) + decoders * 4 * D * D
    if weights > most_weights:
        raise ValueError(f"the model would have over {weights:,} weights, but the limit is {most_weights:,}")
    state = np.random.get_state()
    np.random.seed(seed)
    try:
        return Transformer(vocab_size, **options)
    finally:
        np.random.set_state(state)
