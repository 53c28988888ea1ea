"""Reads and writes fastseq's tokenizer file, and writes the files that `transformers` reads."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastseq.files import LARGEST_VOCABULARY_FILE, StrPath, read_at_most, write_atomically, write_json
from fastseq.io import hub, layout, older_formats
from fastseq.io.parsing import Json, read_vocabulary
from fastseq.io.writer import saving
from fastseq.tokenizer.pretrained import TOKEN_FLAGS, TRAINED

# A checkpoint's special tokens and chat template are stored under this key inside "model", where `tokenizers` ignores
# unknown keys. It rejects an unknown key at the top level.
OWN_KEY = "fastseq_config"
VERSION = 1
BYTE = re.compile(r"<0x[0-9A-F]{2}>")


def with_plain_bytes(inner: Any) -> Any:
    """Makes byte tokens ordinary. Training can add them only as special tokens, which text could spell and
    `transformers` would drop."""
    if not any(token.content == "<0x00>" for token in inner.get_added_tokens_decoder().values()):
        return inner
    content = json.loads(inner.to_str())
    byte_tokens = {token for token in content["model"]["vocab"] if BYTE.fullmatch(str(token))}
    content["added_tokens"] = [token for token in content["added_tokens"] if token["content"] not in byte_tokens]
    return type(inner).from_str(json.dumps(content))


def read(path: StrPath) -> tuple[Any, Json | None]:
    """Returns the tokenizer of the `tokenizers` package, and any config."""
    data = read_at_most(path, LARGEST_VOCABULARY_FILE)
    inner = read_vocabulary(path)
    config = json.loads(data)["model"].get(OWN_KEY) if OWN_KEY.encode() in data else None
    if config is not None and not (isinstance(config, dict) and config.pop("version", None) == VERSION):
        raise ValueError(f"{path} is damaged, or needs a newer fastseq: its {OWN_KEY} is not of version {VERSION}")
    return inner, config


def stands_alone(files: hub.ModelFiles, model_config: Json) -> bool:
    """Whether a model's `tokenizer.json` is the only file that defines its tokenizer."""
    if files.find(layout.TOKENIZER_CONFIG) is not None or (path := files.find(layout.TOKENIZER)) is None:
        return False
    if older_formats.is_model_folder_1(model_config):
        return True
    # When the hub is unreachable, the config that would set the casing may simply be missing from the cache.
    is_unknown = not model_config or bool(files.unreachable)
    return is_unknown or OWN_KEY.encode() in read_at_most(path, LARGEST_VOCABULARY_FILE)


def write(path: Path, inner: Any, config: Mapping[str, Any] | None) -> None:
    text = inner.to_str()
    if config is not None:
        content = json.loads(text)
        content["model"][OWN_KEY] = {"version": VERSION, **config}
        text = json.dumps(content, ensure_ascii=False)
    write_atomically(path, text.encode())


def export(folder: StrPath, inner: Any, config: Mapping[str, Any]) -> None:
    """Writes the files for `transformers`. The config names the class that uses `tokenizer.json` unchanged."""
    added = {
        i: {"content": token.content} | {flag: getattr(token, flag) for flag in TOKEN_FLAGS}
        for i, token in sorted(inner.get_added_tokens_decoder().items())
    }
    whole: Json = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
    whole |= {key: value for key, value in config.items() if value is not None}
    if named := whole.pop("named_templates", None):
        templates = {"default": whole.get("chat_template")} | named
        whole["chat_template"] = [{"name": name, "template": x} for name, x in templates.items() if x is not None]
    texts = [token["content"] for token in added.values() if token["special"]]
    if "<|startoftranscript|>" in texts and type(inner.decoder).__name__ == "ByteLevel":
        whole |= {"tokenizer_class": "WhisperTokenizer", "additional_special_tokens": texts}  # for its pipeline
    with saving(folder) as staging:
        if spellings := whole.pop("spellings", None):
            write_json(staging / layout.SPELLINGS, spellings)
        write(staging / layout.TOKENIZER, inner, None if TRAINED in config else config)
        whole.setdefault("clean_up_tokenization_spaces", False)
        write_json(staging / layout.TOKENIZER_CONFIG, whole | {"added_tokens_decoder": added})
