"""A stop or a full disk at each write of each command."""

import errno
import os
import shutil
import signal
import sys
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fastseq
from tests.helpers import FIXTURES, assert_same_bits, run_python
from tests.tasks.finetuning.conftest import workplace  # noqa: F401

TINY = "model.d_model = 8\nmodel.n_layers = 1\nmodel.d_ff = 8\ntext.tokenizer = 'char'\ntraining.checkpoint_every = 1"
RUNS = {
    "lm": "train lm --text pairs.jsonl --config tiny.toml",
    "translation": "train translation --src tickets.csv --tgt tickets.csv --config tiny.toml",
    "lora": "finetune decoder --train chats.jsonl",
    "full": "finetune encoder --train tickets.csv",
}
OTHERS = {
    "export": "export decoder --out out",
    "quantize": "quantize encoder --weights int8 --out out",
    "embed": "embed encoder tickets.csv --out out/vectors.npy",
    "detect": f"detect {FIXTURES / 'pretrained/detr'} photo.png --out out",
}


class Writes:
    """Calls `fault` at the write with a given number. Audit events show every file operation, whoever makes it."""

    left = 0
    fault = None

    @classmethod
    def note(cls, event, arguments):
        if not cls.left or event not in ("open", "os.mkdir", "os.rename", "os.remove", "fsync"):
            return
        is_write = event != "open" or arguments[2] & (os.O_WRONLY | os.O_RDWR)
        needs_space = event not in ("os.rename", "os.remove")
        if is_write and "__pycache__" not in str(arguments[0]) and (needs_space or cls.fault is not full_disk):
            cls.left -= 1
            if not cls.left:
                cls.fault()


def full_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


FAULTS = {"full": full_disk, "term": lambda: signal.raise_signal(signal.SIGTERM), "int": lambda: signal.raise_signal(2)}


@pytest.fixture(scope="module", autouse=True)
def hook():
    sys.addaudithook(Writes.note)


@pytest.fixture(autouse=True)
def inputs(workplace, monkeypatch):  # noqa: F811
    Path("tiny.toml").write_text(TINY)
    Image.new("RGB", (9, 9)).save("photo.png")
    monkeypatch.setattr(os, "fsync", lambda file: Writes.note("fsync", [file]))


def contents(folder="out"):
    return {str(x.relative_to(folder)): x.is_file() and x.read_bytes() for x in Path(folder).rglob("*")}


def failures(command, line, fault):
    """Restores `out` from `before`, and fails the command at one write after another. Yields after each failure."""
    for number in count(1):
        shutil.rmtree("out", ignore_errors=True)
        if Path("before").exists():
            shutil.copytree("before", "out")
        Writes.left = number
        Writes.fault = FAULTS[fault]
        try:
            status, _, messages = command(line)
        finally:
            is_reached, Writes.left = not Writes.left, 0
        if not is_reached:
            assert status == 0 and number > 2
            return
        assert status in (0, {"full": 1, "term": 143, "int": 130}[fault])
        assert status != 1 or "No space left" in messages or "was left out" in messages, messages
        assert not list(Path().rglob(".*")), number
        yield


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", OTHERS)
def test_the_output_is_the_old_one_or_the_new_one(name, fault, command):
    Path("before").mkdir()
    Path("before/notes.txt").write_text("mine")
    np.save("before/vectors.npy", [1])
    shutil.copytree("before", "out")
    assert command(OTHERS[name])[0] == 0
    new = contents()
    for _ in failures(command, OTHERS[name], fault):
        assert contents() in (contents("before"), new)
        assert command(OTHERS[name])[0] == 0 and contents() == new


@pytest.mark.parametrize("fault", ["full", "term"])
@pytest.mark.parametrize("is_resumed", [False, True])
@pytest.mark.parametrize("name", RUNS)
def test_a_run_stays_whole_and_goes_on_to_the_same_weights(name, is_resumed, fault, command):
    line = f"{RUNS[name]} --out out --resume --max-steps"
    if is_resumed:
        assert command(f"{line} 1")[0] == 0
        shutil.copytree("out", "before")
    assert command(f"{line} 2")[0] == 0
    weights = fastseq.from_pretrained("out").params
    names = set(contents())
    for _ in failures(command, f"{line} 2", fault):
        if is_resumed:
            fastseq.from_pretrained("out")
        if not Path("out/checkpoints/last.safetensors").exists():
            # Windows deletes the mapped file of a text's ids only when it is closed, after the folder's removal failed.
            assert not contents() if sys.platform == "win32" and name == "lm" else not Path("out").exists()
        assert command(f"{line} 2")[0] == 0
        assert set(contents()) == names
        assert_same_bits(fastseq.from_pretrained("out").params, weights)


@pytest.mark.parametrize("moves", [0, 1, 3])
def test_a_save_that_was_killed_outright_is_cleaned_up_by_the_next(moves, command):
    dying = f"""
        import os, sys
        from fastseq.cli import main
        moves = iter(range({moves}))
        def hook(event, arguments):
            if event == "os.rename" and ".staging" not in str(arguments[1]) and next(moves, None) is None:
                os._exit(9)
        sys.addaudithook(hook)
        main({OTHERS["export"].split()})
    """
    assert run_python(dying, check=False).returncode == 9 and not Path("out/config.json").exists()
    assert command(OTHERS["export"])[0] == command("export decoder --out clean")[0] == 0
    assert contents().keys() == contents("clean").keys()
