"""Runs that are stopped by a signal, at a random moment."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from fastseq.training import checkpoint_format
from tests.helpers import ROOT, slow
from tests.tasks.language.test_commands import SENTENCES, SMALL

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it has no such signals")
STEPS = 120
COMMAND = [sys.executable, "-m", "tests.training.stoppable"]
COMMAND += f"train lm --text text --arch xl --config small.toml --max-steps {STEPS} --out run --resume".split()


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    Path("text").write_text(SENTENCES * 60, "utf-8")
    Path("small.toml").write_text(SMALL.format("n_layers = 1\nmem_len = 9"))


def finished():
    return max(map(int, Path("finished").read_text().split() or [0])) if Path("finished").exists() else 0


def weights_at_the_end(launcher):
    subprocess.run([*launcher, *COMMAND], check=True, capture_output=True, timeout=300)
    weights = checkpoint_format.FORMAT._replace(name="fastseq-params").read(Path("run/model.safetensors"))[0]
    shutil.rmtree("run")
    Path("finished").unlink()
    return {name: x.tobytes() for name, x in weights.items()}


def stop(launcher, number, close_pipe, choose):
    """Some stops fall before the first step. -> the exit status, or None if the run had ended"""
    wanted = choose.randrange(STEPS - 10) if choose.random() < 0.9 else 0
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([*launcher, *COMMAND], start_new_session=True, **options) as process:
        while finished() < wanted and process.poll() is None:
            time.sleep(0.002)
        if close_pipe:
            process.stdout.close()
        time.sleep(choose.uniform(0, 0.02 if wanted else 0.5))
        if number == signal.SIGKILL and launcher:  # the ranks may be in groups of their own
            subprocess.run(["pkill", "-KILL", "--session", str(process.pid)])
        else:
            process.send_signal(number)
        process.wait(60)
    while not subprocess.run(["pgrep", "--session", str(process.pid), "-r", "R,S,D"], capture_output=True).returncode:
        time.sleep(0.05)
    return process.returncode


def check_stops(count, launcher, seed):
    expected = weights_at_the_end(launcher)
    choose = random.Random(seed)
    for i in range(count):
        number = [signal.SIGINT, signal.SIGTERM, signal.SIGKILL][i % 3]
        status = stop(launcher, number, i % 2, choose)
        steps = finished()
        print(f"{number.name}, pipe {'closed' if i % 2 else 'open'}: status {status} after step {steps}")
        if number != signal.SIGKILL and steps:
            assert checkpoint_format.read(Path("run/checkpoints/last.safetensors")).progress.step == steps
            assert launcher or steps == STEPS or status == 128 + number
        assert weights_at_the_end(launcher) == expected


@pytest.mark.parametrize("count", [6, pytest.param(35, marks=slow)])
def test_a_stopped_run_loses_no_step_that_it_could_save_and_resumes_to_the_same_bits(count):
    check_stops(count, [], count)


@pytest.mark.skipif(not os.environ.get("OPEN_MPI"), reason="OPEN_MPI does not name a folder with its bin and lib")
def test_so_does_one_under_open_mpi(monkeypatch):
    prefix = Path(os.environ["OPEN_MPI"])
    monkeypatch.setenv("MPI4PY_LIBMPI", str(prefix / "lib" / "libmpi.so"))
    check_stops(15, [prefix / "bin" / "mpiexec", "--allow-run-as-root", "--oversubscribe", "-n", "2"], 0)
