"""The files of a pretrained model, in a folder or on the Hugging Face hub."""

import json
import re
from pathlib import Path
from typing import Any

from fastseq.extras import require
from fastseq.files import LARGEST_SETTINGS, StrPath, read_at_most

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
OWN_FORMAT = "fastseq-model"  # in the config of a folder that fastseq wrote
MOST_LAYERS = 1000  # that any config may ask for


def read_json(path: Path) -> dict[str, Any]:
    data = read_at_most(path, LARGEST_SETTINGS)
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} is damaged: it does not hold a JSON object")
    return content


def find(model: StrPath, name: str) -> Path | None:
    """One of the model's files, or None if it has no such file. A folder comes before a hub model of its name."""
    if (folder := Path(model)).is_dir():
        return folder / name if (folder / name).is_file() else None
    if not isinstance(model, str) or folder.exists() or not HUB_NAME.fullmatch(model):
        raise FileNotFoundError(f"{model} is not a model folder")
    hub, errors = require("huggingface_hub"), require("huggingface_hub.errors")
    try:
        return Path(hub.hf_hub_download(model, name))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # its HTTP client has classes of its own
        if not isinstance(hub.try_to_load_from_cache(model, name), str | None):  # offline, but known to be absent
            return None
        cause = str(error).strip().partition("\n")[0]
        raise OSError(f"{model} is not a folder, and its {name} cannot be had from Hugging Face: {cause}") from error


def get(model: StrPath, name: str) -> Path:
    if (path := find(model, name)) is None:
        raise FileNotFoundError(f"{model} has no {name}")
    return path
