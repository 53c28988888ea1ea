"""What differs on Windows: file names, default encodings, locks, open files, pipes and ways to stop.

Most of these tests run on any system. `make test-wine` runs them all.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from fastseq import files
from fastseq.cli import main
from fastseq.io import writer
from fastseq.training.report import Report
from tests.helpers import FIXTURES, ROOT

on_windows = pytest.mark.skipif(sys.platform != "win32", reason="only Windows behaves so")
MODULE = [sys.executable, "-m", "fastseq"]
# In cp932 the second bytes of 表 and ソ are backslashes, and 𠮷 does not exist.
TEXT, SETTINGS, OUT = "表 𠮷/吾輩.txt", "表 𠮷/設定.toml", "表 𠮷/ソース"
TRAIN = ["train", "lm", "--text", TEXT, "--config", SETTINGS, "--out", OUT, "--resume", "--max-steps"]


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    Path(TEXT).parent.mkdir()
    Path(TEXT).write_text("吾輩は猫である。𠮷田\n" * 200, "utf-8", newline="\r\n")
    settings = "# メモ帳\nmodel.d_model = 8\nmodel.n_layers = 1\ntext.tokenizer = 'char'\ntraining.log_every = 1\n"
    Path(SETTINGS).write_text(settings, "utf-8-sig", newline="\r\n")


def fastseq(*arguments, status=0):
    """Runs the command with the streams of a Western Windows, whose encoding has no Japanese."""
    env = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = subprocess.run([*MODULE, *arguments], env=env, capture_output=True, timeout=120)
    assert done.returncode == status, done.stderr
    return done


def test_japanese_names_and_text_survive_training_resuming_and_generating():
    fastseq(*TRAIN, "1")
    assert b"resuming after step 1" in fastseq(*TRAIN, "2").stderr
    assert not list(Path(OUT).glob(".*")) and not list(Path(OUT).glob("tmp*"))
    assert fastseq("generate", OUT, "--prompt", "𠮷田", "--max-tokens", "2").stdout.decode().startswith("𠮷田")


def test_another_process_cannot_write_to_a_locked_folder():
    with writer.locked(Path(OUT)):
        assert b"another run is using" in fastseq(*TRAIN, "1", status=1).stderr
    assert not Path(OUT).exists()


def test_a_closed_pipe_ends_a_command_quietly():
    reader, pipe = os.pipe()
    os.close(reader)
    line = [*MODULE, "generate", FIXTURES / "language_model_v1"]
    done = subprocess.run(line, stdout=pipe, stderr=subprocess.PIPE, timeout=120)
    os.close(pipe)
    assert (done.returncode, done.stderr) == (141, b"")


@on_windows
def test_a_save_waits_for_a_reader_to_close_the_old_file(monkeypatch):
    for content in b"old", b"new":
        with writer.saving(OUT) as staging:
            (staging / "weights").write_bytes(content)
            if content == b"new":
                reader = Path(OUT, "weights").open("rb")  # noqa: SIM115
                monkeypatch.setattr(files.time, "sleep", lambda _, reader=reader: reader.close())
    assert reader.closed and Path(OUT, "weights").read_bytes() == b"new"


@on_windows
def test_a_file_that_stays_open_is_named_and_kept(monkeypatch):
    monkeypatch.setattr(files.time, "sleep", lambda _: None)
    with Path(TEXT).open("rb"), pytest.raises(PermissionError, match="another program may have it open"):
        files.write_atomically(Path(TEXT), b"new")
    assert Path(TEXT).read_bytes() != b"new" and not list(Path(TEXT).parent.glob(".*"))


@on_windows
@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGBREAK", 149)])
def test_ctrl_c_and_ctrl_break_save_the_run(name, status, monkeypatch, capfd):
    with monkeypatch.context() as patch:
        patch.setattr(Report, "step", lambda *_: signal.raise_signal(getattr(signal, name)))
        assert main([*TRAIN, "3"]) == status
    assert main([*TRAIN, "3"]) == 0
    assert "resuming after step 1" in capfd.readouterr().err


@on_windows
def test_a_killed_run_leaves_no_lock_and_resumes():
    fastseq(*TRAIN, "1")
    with subprocess.Popen([*MODULE, *TRAIN, "100000"], stderr=subprocess.PIPE) as run:
        next(line for line in run.stderr if line.startswith(b"step 3"))
        run.kill()
    assert b"resuming after step 1" in fastseq(*TRAIN, "2").stderr
