import json
import shutil
from pathlib import Path

import pytest

import fastseq
from tests.tokenizer.tokenizer_cases import FOLDER

SIZES = {"d_model": 32, "n_heads": 2, "n_layers": 2, "d_ff": 64, "max_len": 256, "init_std": 0.2}
ANSWERS = {"cat": "mat", "world": "Hello"}
TICKETS = [
    {"text": f"{start} {word}", "team": word} for word in ("cat", "It", "world") for start in ("the", "on", "the the")
] * 6


def chat(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    """A tiny random `decoder` and `encoder`, and rows for each."""
    monkeypatch.chdir(tmp_path)
    for name, tokenizer, kind in ("decoder", "smollm", fastseq.Llama), ("encoder", "distilbert_cased", fastseq.Bert):
        shutil.copytree(FOLDER / tokenizer, name, ignore=shutil.ignore_patterns("config.json"))
        kind(len(fastseq.Tokenizer.from_pretrained(FOLDER / tokenizer)), **SIZES).save_pretrained(name)
    write_rows("chats.jsonl", [{"messages": chat(*pair), "id": 1} for pair in ANSWERS.items()] * 10)
    write_rows("pairs.jsonl", [{"prompt": a, "completion": b} for a, b in ANSWERS.items()] * 10)
    Path("tickets.csv").write_text("text,team\n" + "".join("{text},{team}\n".format(**row) for row in TICKETS))
