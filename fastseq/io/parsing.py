"""Reads settings files, and refuses what this version of fastseq does not understand in them."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fastseq.extras import require
from fastseq.files import LARGEST_SETTINGS, LARGEST_VOCABULARY_FILE, StrPath, read_at_most

Json = dict[str, Any]


def read_json(path: Path, kind: type = dict) -> Any:
    data = read_at_most(path, LARGEST_SETTINGS)
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if not isinstance(content, kind):
        raise ValueError(f"{path} is damaged: it does not hold a JSON {'object' if kind is dict else 'array'}")
    return content


def read_vocabulary(path: StrPath) -> Any:
    """Reads a `tokenizer.json` into a tokenizer of the `tokenizers` package."""
    lib = require("tokenizers")
    data = read_at_most(path, LARGEST_VOCABULARY_FILE)
    try:
        return lib.Tokenizer.from_str(data.decode("utf-8-sig"))
    except Exception as error:  # `tokenizers` raises plain Exception
        raise ValueError(f"{path} cannot be loaded as a tokenizer: {error}") from None


def versioned(content: Json, source: StrPath, version: int, *sections: str) -> Json:
    """Checks the version of one of fastseq's own files, and that each of the sections is an object."""
    if content.get("version") != version:
        raise ValueError(f"{source} has format version {content.get('version')}, which needs a newer fastseq")
    for section in sections:
        if not isinstance(content.get(section), dict):
            raise ValueError(f"{source} is damaged: it lacks {section!r}")
    return content


def unsupported(source: StrPath, key: str, value: object) -> ValueError:
    return ValueError(f"{source} has {key} = {value!r}, which fastseq does not support")


def check_keys(config: Json, source: StrPath, allowed: Mapping[str, Sequence[object]], known: str = "") -> None:
    """Refuses a key that is set to a value that `allowed` does not list for it.

    `known` names, between spaces, the other keys that are honoured or change nothing. If it is given, every key that is
    in neither place is refused too, unless it is empty or false.
    """
    for key, value in config.items():
        is_unknown = bool(known and value) and key not in known.split()
        if value not in (None, *allowed[key]) if key in allowed else is_unknown:
            raise unsupported(source, key, value)
