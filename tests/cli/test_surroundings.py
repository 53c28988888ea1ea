"""The command obeys the process around it, and names the cause in one line if it cannot."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from fastseq.backends.cpu import threads
from fastseq.training import process_group
from tests.helpers import FIXTURES, run_python
from tests.tasks.translation.test_translator import SOURCES, TARGETS

MODULE = [sys.executable, "-m", "fastseq"]
TRANSLATOR = str(FIXTURES / "translator_v1")


def one_line_of(command, **options):
    done = subprocess.run(command, stderr=subprocess.PIPE, text=True, timeout=60, **options)
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and done.stderr.startswith("fastseq: error: ")
    return done.stderr


@pytest.mark.parametrize("name", ["FASTSEQ_NUM_THREADS", "FASTSEQ_ISA", "FASTSEQ_BACKEND", "FASTSEQ_PRECISION"])
def test_a_bad_variable(name):
    script = Path(sys.executable).with_name("fastseq")
    for start in MODULE, *[[script]] * script.exists():
        assert f"{name}='x'" in one_line_of([*start, "info"], env=os.environ | {name: "x"})


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a shell and /dev/full")
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"translate {TRANSLATOR} <&-", "standard input is closed"),
        (f"translate {TRANSLATOR} </dev/null >&-", "standard output is closed"),
        ("info >&-", "standard output is closed"),
        ("info >/dev/full", "No space left"),
        (f"generate {FIXTURES / 'language_model_v1'} >/dev/full", "No space left"),
    ],
)
def test_a_closed_or_full_stream(line, cause):
    assert cause in one_line_of(f"{' '.join(MODULE)} {line}", shell=True)


def test_a_tokenizers_package_that_is_too_new(refusal, monkeypatch):
    monkeypatch.setattr("tokenizers.__version__", "1.0.0")
    assert "version 1.0.0 is installed, but one below 1 is needed" in refusal(f"translate {TRANSLATOR}")


def test_each_line_on_an_open_pipe_is_answered():
    with subprocess.Popen([*MODULE, "translate", TRANSLATOR], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        for source, target in zip(SOURCES, TARGETS, strict=True):
            process.stdin.write(f"{source}\n".encode())
            process.stdin.flush()
            assert process.stdout.readline() == f"{target}\n".encode()
        process.stdin.close()
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("variables", "count"),
    [
        ({"OMP_NUM_THREADS": "1"}, 1),
        ({"OMP_NUM_THREADS": "1,4"}, 1),
        ({"OMP_NUM_THREADS": "1", "FASTSEQ_NUM_THREADS": "3"}, 3),
        ({"OMP_NUM_THREADS": "many"}, threads.usable_cores()),
        ({"OMP_NUM_THREADS": "999"}, threads.usable_cores()),
    ],
)
def test_the_threads_that_a_scheduler_allows(variables, count):
    assert int(run_python("import fastseq; print(fastseq.get_num_threads())", **variables).stdout) == count


def test_a_launcher_that_gives_a_rank_and_no_size(monkeypatch):
    world = SimpleNamespace(size=2)
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", SimpleNamespace(COMM_WORLD=world))
    assert process_group.launched_comm() is None
    monkeypatch.setenv("PMIX_RANK", "1")
    assert process_group.launched_comm() is world
    world.size = 1
    with pytest.raises(OSError, match="uses another MPI library"):
        process_group.launched_comm()
    monkeypatch.setenv("PMIX_RANK", "0")
    assert process_group.launched_comm() is None


def test_ranks_that_are_bound_to_one_core_are_told_so(monkeypatch):
    pair = process_group.ProcessGroup()
    pair.size = 2
    threads.set_num_threads(1)
    monkeypatch.setattr(threads, "allowed_cores", lambda: {0})
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    assert pair.layout().startswith("2 ranks x 1 thread;") and "--bind-to none" in pair.layout()
