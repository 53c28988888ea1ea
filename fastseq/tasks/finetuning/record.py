"""`finetune.json` records how a run started, since `config.json` is taken in a PEFT or transformers folder."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fastseq.data.records import Record
from fastseq.files import write_json
from fastseq.io import adapters, hub
from fastseq.training.checkpoints import check_folder, has_checkpoint
from fastseq.training.folder import TOKENIZER
from fastseq.training.settings import Settings, resumed, saved_settings

FILE = "finetune.json"
FORMAT = "fastseq-finetune"
VERSION = 1
MODEL_FILES = hub.CONFIG, TOKENIZER, adapters.CONFIG, adapters.WEIGHTS
# When you add a setting, add it here too, with the value that preserves the behaviour of runs saved without it.
ADDED: Settings = {}


class RunRecord(NamedTuple):
    base: hub.Origin
    checksums: dict[str, str]  # one checksum for the examples of each file
    settings: Settings


def checksum(records: Sequence[Record]) -> str:
    digest = hashlib.sha256()
    for record in records:
        digest.update(json.dumps(sorted(record.fields.items(), key=str), default=str).encode())
    return digest.hexdigest()


def write(folder: Path, run: RunRecord) -> None:
    facts = {"format": FORMAT, "version": VERSION, "base": run.base._asdict(), "checksums": run.checksums}
    write_json(folder / FILE, facts | run.settings)


def read(folder: Path) -> dict[str, Any]:
    """Returns the folder's run record, or an empty dict if it has none."""
    path = folder / FILE
    if not path.is_file():
        return {}
    content = hub.read_json(path)
    if content.get("format") != FORMAT or not all(isinstance(content.get(key), dict) for key in ("base", "checksums")):
        raise ValueError(f"{path} is damaged, or was not written by fastseq")
    if content.get("version") != VERSION:
        raise ValueError(f"{path} has format version {content.get('version')}, which needs a newer fastseq")
    return content


def saved_run(folder: Path, resume: bool) -> dict[str, Any]:
    """Returns the record of the run to resume, or {} for a new run. Raises if anything would be overwritten."""
    if not (resume and has_checkpoint(folder)):
        check_folder(folder, False, MODEL_FILES)
        return {}
    if not (content := read(folder)):
        raise ValueError(f"the run in {folder} was not begun by finetune; choose another folder")
    return content


def resumed_settings(folder: Path, saved: Mapping[str, Any], like: Settings, changes: Mapping[str, Any]) -> Settings:
    """Returns a resumed run's settings. Its limits may change, and so may `recompute`, which affects no result."""
    before = saved_settings(folder / FILE, saved, like, ADDED)
    model_changes = changes.get("model", {})
    if isinstance(model_changes, Mapping) and "recompute" in model_changes:
        before["model"]["recompute"] = model_changes["recompute"]
    if "max_steps" in changes.get("training", {}):
        before["training"]["max_epochs"] = None
    return resumed(before, None, None, changes, print)
