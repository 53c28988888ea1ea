"""The command that writes a GPU report, run on the stand-in at tiny sizes."""

import argparse
import getpass
import json
import os
import socket
import subprocess
import sys

import pytest

from benchmarks.gpu import __main__ as command
from benchmarks.gpu import report, stages
from benchmarks.gpu.measure import measure, summary
from benchmarks.gpu.random_model import save_random_model
from benchmarks.gpu.rows import ROWS
from benchmarks.gpu.stages import Outcome, Stage
from tests.helpers import ROOT, normal


@pytest.fixture(autouse=True)
def not_within_a_report(pytestconfig):
    if pytestconfig.getoption("gpu") or sys.platform != "linux":
        pytest.skip("the command is tested on the stand-in")


def python(code):
    return [sys.executable, "-c", code]


def timed(name, seconds, *results):
    line = json.dumps({"seconds": seconds, "megabytes": 1, "results": list(map(summary, results))})
    return Outcome(name, "passed", 1, f"a library's warning\n{line}\n")


def test_the_command_times_and_tests_though_a_peer_fails(cupy, tmp_path):
    (tmp_path / "torch.py").write_text("import pathlib; raise OSError(f'no driver in {pathlib.Path.home()}/lib')")
    path = os.pathsep.join([str(tmp_path), os.environ["PYTHONPATH"]])
    options = ["--tiny", "--skip", "build", "--select", "dropout_draws", "--out", tmp_path / "report.md"]
    environment = os.environ | {"PYTHONPATH": path, "PYTEST_XDIST_AUTO_NUM_WORKERS": "1", "FASTSEQ_PRECISION": "bf16"}
    environment["HOME"] = str(tmp_path / "somebody")
    done = subprocess.run([sys.executable, "-m", "benchmarks.gpu", *options], cwd=ROOT, env=environment, text=True)
    text = (tmp_path / "report.md").read_text()
    assert [name for name in ROWS if f"| {name} fastseq | passed |" not in text] == []
    assert "| tests | passed |" in text and "1 passed" in text and "did not finish" not in text
    assert done.returncode == 1 and "| xent torch | failed |" in text and "no driver in ~/lib" in text
    assert "somebody" not in text and str(ROOT) not in text and str(tmp_path) not in text


@pytest.mark.parametrize("workload", ROWS)
def test_the_peer_does_the_same_work(cupy, launched, monkeypatch, tmp_path, workload):
    """PyTorch runs on the CPU here."""
    peer = next(iter(ROWS[workload].aims))
    pytest.importorskip("peft")
    monkeypatch.setattr("benchmarks.with_layers.placed", None)  # which is put back afterwards
    save_random_model(tmp_path, tiny=True)
    ours = report.Timing(**measure(workload, "fastseq", str(tmp_path), tiny=True))
    assert report.agree(ours, report.Timing(**measure(workload, peer, str(tmp_path), tiny=True, device="cpu")))


def test_the_stages_fit_in_eight_minutes(monkeypatch):
    monkeypatch.setenv("BOOK_DIR", "book")
    planned = command.plan(argparse.Namespace(skip=[], tiny=False, select=""), "folder")
    assert sum(stage.seconds for stage in planned) < 480 and min(stage.seconds for stage in planned) > stages.GRACE
    assert {"build", "better_rnnlm book", "tests"} <= {stage.name for stage in planned}


def test_the_rest_goes_on_whatever_happens_to_a_stage(monkeypatch):
    monkeypatch.setattr(stages, "GRACE", 0.1)
    planned = [
        Stage("hangs", ["sh", "-c", "trap '' INT; sleep 600 & wait"], 0.3),
        Stage("fails", python("raise SystemExit('the cause')"), 600),
        Stage("crashes", python("import os; os.kill(os.getpid(), 9)"), 600),
        Stage("incomplete", python(""), 600, ["json", "no_such_package"]),
        Stage("works", python(""), 600),
    ]
    outcomes = list(stages.run_stages(planned, os.environ))
    assert [x.status for x in outcomes] == ["ran out of time", "failed", "failed", "lacks no_such_package", "passed"]
    text = report.page(outcomes, [stage.name for stage in planned] + ["last"], tiny=False)
    assert "the cause" in text and "Killed" in text and "| last | did not finish |" in text
    assert not report.all_is_well(outcomes) and report.all_is_well(outcomes[-1:])


@pytest.mark.parametrize(
    ("error", "shown"), [(1e-5, "2.00"), (1.0, "results differ"), (float("nan"), "results differ")]
)
def test_a_speed_up_is_given_only_for_the_peers_results(error, shown):
    expected = normal(100, 100)
    found = expected.copy()
    found[3, 4] += error
    outcomes = [timed("xent fastseq", 0.001, found), timed("xent torch", 0.002, expected)]
    assert f"| 1.000 | 2.000 | {shown} | 1.5 |" in report.page(outcomes, [], tiny=False)
    assert report.all_is_well(outcomes) == (shown == "2.00")


def test_names_and_folders_are_hidden(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "ann")
    monkeypatch.setattr(socket, "gethostname", lambda: "lab.example")
    monkeypatch.setenv("HOME", "/people/a b")
    text = f"-I/people/a b/x, {ROOT}/y, /cache_ann/z, pytest-of-ann, ann@lab.example cannot"
    assert report.anonymised(text) == "-I~/x, <checkout>/y, /cache_<user>/z, pytest-of-<user>, <user>@<host> cannot"
