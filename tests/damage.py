"""Damages a saved file at random, and opens what is left with the reader that users would.

python -m tests.damage COUNT [FIRST_SEED]    # many more cases than the tests run
"""

import json
import shutil
import sys
import tempfile
import tomllib
import traceback
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np

import fastseq
from fastseq.tasks.language.presets import LAPTOP, TextSettings
from fastseq.training.settings import changed, checked_changes, read_settings
from tests.helpers import FIXTURES
from tests.seeds import run_seeds

ABSURD = [0, -1, 1, 3, 999, 10**5, 10**9, 2**63, 10**40, 0.5, 1e308, float("nan"), True, None, "", "x", [], [[]], {}]
MOST_MEMORY = 32 << 20
TEXT = "the cat sat on the mat\n" * 20
TINY = b"""
text.tokenizer = "char"
text.batch_size = 2
text.time_size = 4
model.d_model = 4
model.n_heads = 1
model.n_layers = 1
model.d_ff = 4
"""


def with_damaged_bytes(data, choose):
    start = int(len(data) * choose.random() ** choose.choice([1, 4]))  # headers come first
    end = start + choose.choice([1, 1, 1, 4, 100])
    flipped = bytes([data[start] ^ 1 << choose.randrange(8)]) + data[start + 1 : end]
    middle = choose.choice([flipped, flipped, b"", b"\xff" * (end - start), choose.randbytes(end - start)])
    return data[:start] if choose.random() < 0.1 else data[:start] + middle + data[end:]


def with_absurd_value(value, choose):
    if not isinstance(value, dict | list) or not value or choose.random() < 0.03:
        return choose.choice(ABSURD)
    keys = list(value) if isinstance(value, dict) else range(len(value))
    key = choose.choice([*keys, *[key for key in keys if isinstance(value[key], dict)] * 3])
    if choose.random() < 0.1:
        del value[key]
    else:
        value[key] = with_absurd_value(value[key], choose)
    return value


def damaged(path, choose):
    data = path.read_bytes()
    if path.suffix in (".pkl", ".jsonl") or choose.random() < 0.4:
        return with_damaged_bytes(data, choose)
    if path.suffix == ".json":
        return json.dumps(with_absurd_value(json.loads(data), choose)).encode()
    if path.suffix == ".toml":
        key = choose.choice([key for section in tomllib.loads(data.decode()).values() for key in section])
        return data.replace(f"{key} = ".encode(), f"{key} = {json.dumps(choose.choice(ABSURD))} #".encode())
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.dumps(with_absurd_value(json.loads(data[8:end]), choose)).encode()
    return len(header).to_bytes(8, "little") + header + data[end:]


def train(folder, steps):
    settings = read_settings(folder / "tiny.toml") | {"training": {"max_steps": steps, "checkpoint_every": 1}}
    fastseq.train_lm(folder / "text.txt", folder, settings=settings, resume=True, progress=False)


def prepare(folder):
    """A sound original of each kind, in a folder of the reader's name."""
    np.random.seed(0)
    for name in "pickle", "params", "run", "settings":
        (folder / name).mkdir()
        (folder / name / "tiny.toml").write_bytes(TINY)
    fastseq.BetterRnnlm(5, 2, 2).save_params(folder / "pickle/weights.pkl")
    fastseq.BetterRnnlm(5, 2, 2).save_params(folder / "params/weights.safetensors")
    (folder / "run/text.txt").write_text(TEXT)
    train(folder / "run", 1)
    for name, source in ("translator", "translator_v1"), ("generator", "language_model_v1"):
        shutil.copytree(FIXTURES / source, folder / name, ignore=shutil.ignore_patterns("checkpoints"))
    for name, source in (
        ("gpt2", "gpt2"),
        ("bert", "sequence"),
        ("llama", "llama_linear"),
        ("roberta", "roberta_masked"),
    ):
        shutil.copytree(FIXTURES / "pretrained" / source, folder / name)
    for name, source in ("chat", "smollm"), ("merges", "gpt2_with_other_marks"):
        shutil.copytree(FIXTURES / "tokenizers" / source, folder / name)


def use_tokenizer(folder):
    tokenizer = fastseq.Tokenizer.from_pretrained(folder)
    tokenizer.encode_aligned(["the cat"], ["a </s>"], 9)
    tokenizer.chat_template = tokenizer.chat_template or "{{ messages }}"
    tokenizer.encode_chat([{"role": "user", "content": "<|im_end|>"}])


CHECKPOINT = "config.json", "model.safetensors"
# Each reader, with a first use of what it gives, and the files that it reads.
READERS = {
    "pickle": (lambda at: fastseq.BetterRnnlm(5, 2, 2).load_params(at / "weights.pkl"), ["weights.pkl"]),
    "params": (
        lambda at: fastseq.BetterRnnlm(5, 2, 2).load_params(at / "weights.safetensors"),
        ["weights.safetensors"],
    ),
    "settings": (
        lambda at: TextSettings(**changed(LAPTOP, checked_changes(read_settings(at / "tiny.toml")))["text"]),
        ["tiny.toml"],
    ),
    "run": (
        lambda at: train(at, 2),
        [
            "fastseq_run.json",
            "fastseq_files.json",
            "log.jsonl",
            "checkpoints/tokenizer.json",
            "checkpoints/last.safetensors",
        ],
    ),
    "translator": (lambda at: fastseq.Translator.load(at).translate(["the cat"], 1), [*CHECKPOINT, "tokenizer.json"]),
    "generator": (lambda at: fastseq.TextGenerator.load(at).generate("the cat", 2), [*CHECKPOINT, "tokenizer.json"]),
    "gpt2": (lambda at: fastseq.GPT.from_pretrained(at).predict([[0]]), CHECKPOINT),
    "bert": (lambda at: fastseq.Bert.from_pretrained(at).predict([[0]]), CHECKPOINT),
    "llama": (lambda at: fastseq.from_pretrained(at).predict([[0]]), [*CHECKPOINT, "generation_config.json"]),
    "roberta": (lambda at: fastseq.from_pretrained(at).predict([[0]]), CHECKPOINT),
    "chat": (use_tokenizer, ["config.json", "tokenizer.json", "tokenizer_config.json"]),
    "merges": (use_tokenizer, ["vocab.json", "tokenizer_config.json"]),
}


@np.errstate(all="ignore")
def check(originals, name, choose):
    """-> how the case ended, if that is an allowed way. Not all damage can be told from a sound file."""
    read, files = READERS[name]
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(originals / name, Path(scratch, name))
        path = folder / choose.choice(files)
        path.write_bytes(damaged(path, choose))
        tracemalloc.start()
        try:
            read(folder)
        except (ValueError, TypeError, OSError, FloatingPointError) as error:
            if not traceback.extract_tb(error.__traceback__)[-1].line.startswith("raise"):
                raise
            return "refused"
        finally:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert peak < MOST_MEMORY
    return "opened"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        prepare(Path(folder))
        run_seeds(partial(check, Path(folder)), list(READERS), *map(int, sys.argv[1:]))
