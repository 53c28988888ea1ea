"""Converts the folders of earlier releases to the current formats. docs/folders.md lists them."""

import hashlib
import shutil
import zlib
from collections.abc import Collection
from pathlib import Path

import numpy as np

from fastseq.io import layout
from fastseq.io.hub import ModelFiles
from fastseq.io.parsing import Json, read_json, read_vocabulary, versioned
from fastseq.io.writer import refuse_to_replace
from fastseq.layers.tree import AnyLayer
from fastseq.weights import lora
from fastseq.weights.comparing import saved_weights

FINETUNE, PREFIX = "finetune.json", "fastseq_prefix.json"
NEVER_FROM_FINETUNE = layout.CHAT_TEMPLATE, layout.NAMED_TEMPLATES, layout.MODULES, "special_tokens_map.json"
JOBS = {"language modelling": "train lm", "translation": "train translation"}
SECTIONS = "text", "data", "model", "optimizer", "training"
# The first release did not save these settings, and behaved as if they had these values.
ADDED: Json = {"xl": {"pre_norm": True}, "transformer": {"rotary": False, "gated": False}}


def is_model_folder_1(config: Json) -> bool:
    return config.get("format") == "fastseq-model"


def _checked_vocab_size(folder: Path, config: Json) -> object:
    vocabulary = read_vocabulary(folder / layout.TOKENIZER).get_vocab()
    size = config.get("vocab_size", len(vocabulary))
    if "tokenizer_sha256" in config:
        matches = config["tokenizer_sha256"] == hashlib.sha256(ascii(sorted(vocabulary.items())).encode()).hexdigest()
    else:  # the first release stored only the size, and a pretrained embedding matrix may be larger
        matches = config["text"].get("tokenizer") == "pretrained" or size == len(vocabulary)
    if not matches:
        raise ValueError(f"{folder / layout.TOKENIZER} is not the tokenizer that this model was trained with")
    return size


def model_config(folder: Path, config: Json) -> Json:
    """Converts the `config.json` of model folder 1."""
    versioned(config, folder / layout.CONFIG, 1, "text", "model")
    settings = config["model"] | {"vocab_size": _checked_vocab_size(folder, config)}
    family = str(settings.pop("arch", "transformer"))
    if settings.get("max_len", 0) is None:
        settings["max_len"] = config["text"].get("time_size")
    if family == "lstm":
        width = settings.pop("d_model", None)
        settings |= {"wordvec_size": width, "hidden_size": width, "dropout_ratio": settings.pop("dropout", None)}
    own = {"model_type": layout.OWN_MODEL_TYPE, "version": 2, "family": "gpt2" if family == "gpt" else family}
    return own | {"settings": ADDED.get(family, {}) | settings}


def companion(files: ModelFiles, name: str) -> Json:
    """What an older folder has in place of the file of that name, or {}."""
    config = files.json(layout.CONFIG)
    is_folder_1 = is_model_folder_1(config)
    if name == layout.GENERATION and is_folder_1 and "time_size" in config["text"]:
        # A vocabulary that was trained here begins with BOS and EOS, and in this format sampling always skips both.
        is_trained = read_vocabulary(files.get(layout.TOKENIZER)).token_to_id("</s>") == 1
        saved = versioned({"generation": {}} | config, files.name, 1, "generation")["generation"]
        return ({"suppress_tokens": [0, 1]} if is_trained else {}) | saved
    if name != layout.TASK:
        return {}
    task = {key: x for key, x in config["text"].items() if key in ("time_size", "max_length")} if is_folder_1 else {}
    task |= {"data": config["text"]} if is_folder_1 else {}
    if files.is_local and (run := _finetune_run(files.path)):
        task["data"] = run["settings"]["data"]
    if prefix := files.json(PREFIX):
        task["prefix"] = versioned(prefix, f"{PREFIX} of {files.name}", 1).get("prefix")
    return {"version": 1} | task if task else {}


def adapter_1_checksum(model: AnyLayer, replaced: Collection[str]) -> int:
    """Version 1 of an adapter checks only its base's norms and biases."""
    views = lora.views_of(model, saved_weights(model), with_unnamed=not hasattr(model, "checkpoint_views"))
    vectors = [view for name, view in views.items() if view.ndim == 1 and name not in replaced]
    return zlib.crc32(b"".join(np.asarray(vector, np.float32).tobytes() for vector in vectors))


def _finetune_run(folder: Path) -> Json:
    path = folder / FINETUNE
    if not path.is_file() or not (folder / layout.LOG).exists():  # then the name is a coincidence
        return {}
    saved = versioned(read_json(path), path, 1, "base", "checksums", *SECTIONS[1:])
    run = {"job": "finetune", "base": saved["base"], "checksums": saved["checksums"], "splits_duplicates": True}
    return run | {"settings": {section: saved[section] for section in SECTIONS[1:]}}


def resumed_run(folder: Path) -> Json:
    """Returns the record of an older run, or {}. It also copies the files that resuming now needs to `checkpoints`."""
    config = read_json(folder / layout.CONFIG) if (folder / layout.CONFIG).is_file() else {}
    if not is_model_folder_1(config):
        refuse_to_replace(folder, layout.found_in(folder, NEVER_FROM_FINETUNE))
        return _finetune_run(folder)
    found = layout.found_in(folder, layout.MODEL_FILES + layout.TOKENIZER_FILES)
    refuse_to_replace(folder, set(found) - {layout.CONFIG, layout.WEIGHTS, layout.TOKENIZER})  # it wrote no others
    versioned(config, folder / layout.CONFIG, 1, *SECTIONS)
    settings = {section: config[section] for section in SECTIONS if section != "data"}
    settings["model"] = ADDED.get(str(config["model"].get("arch", "transformer")), {}) | config["model"]
    settings["optimizer"] = {"kind": "adamw"} | config["optimizer"]
    if "time_size" in config["text"]:
        settings["text"] = {"special": False} | config["text"]
    run = {"job": JOBS.get(str(config.get("task"))), "preset": config.get("preset"), "checksums": config["data"]}
    run |= {"base": {"name": config.get("init"), "revision": None}, "settings": settings, "splits_duplicates": True}
    run |= {"vocab_size": _checked_vocab_size(folder, config), "generation": config.get("generation")}
    for name, copy in (layout.TOKENIZER, layout.TOKENIZER), (layout.WEIGHTS, "chosen.safetensors"):
        if (folder / name).exists():
            shutil.copyfile(folder / name, folder / layout.CHECKPOINTS / copy)
    return run | {"cuts_between_words": bool(config.get("cuts_between_words"))}
