import json
import os
import pickle
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import fastseq
from fastseq.backends.cpu import threads
from fastseq.training.data_loader import shard_indices
from tests.helpers import ROOT, assert_close, assert_same_bits
from tests.tasks.language.test_commands import SENTENCES, SMALL
from tests.tasks.translation.conftest import corpus  # noqa: F401
from tests.training.test_fit import PLAN


def launch(ranks, *arguments):
    pytest.importorskip("mpi4py")
    if not (
        mpiexec := shutil.which(
            "mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
        )
    ):
        pytest.skip("mpiexec is not installed")
    env = {name: x for name, x in os.environ.items() if name != "FASTSEQ_NUM_THREADS"}
    env["PYTHONPATH"] = env.get("PYTHONPATH", "") + os.pathsep + str(ROOT)
    command = [mpiexec, "-n", str(ranks), sys.executable, "-m", *arguments]
    return subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120)


def attempt(ranks, out, plan=(), **options):
    return launch(ranks, "tests.training.ranks", json.dumps({"out": str(out), "plan": PLAN | dict(plan), **options}))


def train(ranks, out, plan=(), **options):
    """-> the weights and the result, which all ranks share"""
    done = attempt(ranks, out, plan, **options)
    assert done.returncode == 0 and done.stderr.count("stopped by") == 1, done.stderr
    (params, result, used), *others = (pickle.loads(Path(f"{out}.{rank}").read_bytes()) for rank in range(ranks))
    for other in others:
        assert_same_bits(other[0], params)
        assert other[1] == result
    assert used <= {max(threads.usable_cores() // ranks, 1)}
    return params, result


def assert_like_one_process(tmp_path, ranks, accumulate, **options):
    params, result = train(ranks, tmp_path / "team", {"accumulate": accumulate}, **options)
    expected, alone = train(1, tmp_path / "alone", {"accumulate": ranks * accumulate})
    for param, wanted in zip(params, expected, strict=True):
        assert_close(param, wanted, 1e-4)
    assert result.steps == 20 and [x["epoch"] for x in result.log] == [x["epoch"] for x in alone.log]
    assert_close(*([x.get("loss") or x.get("valid_loss", 0) for x in run.log] for run in (result, alone)), 1e-4)


@pytest.mark.parametrize(("ranks", "accumulate"), [(2, 1), (3, 2)])
def test_ranks_give_the_weights_of_one_process_with_their_batches_combined(tmp_path, ranks, accumulate):
    assert_like_one_process(tmp_path, ranks, accumulate)


@pytest.mark.parametrize("stateful", [False, True])
@pytest.mark.parametrize(("count", "size", "accumulate"), [(17, 2, 1), (17, 3, 2), (2, 3, 1), (12, 4, 3)])
def test_an_epochs_batches_are_shared_out_once_each(stateful, count, size, accumulate):
    taken = []
    for rank in range(size):
        for first in range(0, count, accumulate * size):
            taken += shard_indices(first, count, accumulate * size, SimpleNamespace(rank=rank, size=size), stateful)
    assert (taken if stateful else sorted(taken)) == list(range(count))


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout.strip()
    return state[:1] not in ("", "Z")


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return train(2, tmp_path_factory.mktemp("undisturbed") / "run", dropout=0.2)[0]


@pytest.mark.parametrize(("fault", "step"), [("SIGKILL", 4), ("raise", 4), ("SIGINT", 7)])
def test_a_fault_on_one_rank_ends_the_job_and_the_run_resumes(tmp_path, undisturbed, fault, step):
    assert attempt(2, tmp_path / "run", dropout=0.2, fault=fault).returncode != 0
    pids = (tmp_path / "run.pids").read_text().split()
    for _ in range(100):
        if running := list(filter(is_running, pids)):
            time.sleep(0.1)
    assert len(pids) == 2 and not running
    assert f"resuming after step {step}\n" in attempt(2, tmp_path / "run", dropout=0.2, resume=True).stderr
    assert_same_bits(pickle.loads((tmp_path / "run.1").read_bytes())[0], undisturbed)


def test_each_ranks_state_is_in_the_checkpoint(tmp_path):
    plan, options = {"schedule": "constant"}, {"stateful": True, "dropout": 0.2}
    train(2, tmp_path / "run", plan | {"max_steps": 4}, **options)
    shutil.copytree(tmp_path / "run", tmp_path / "fewer")
    resumed, _ = train(2, tmp_path / "run", plan, resume=True, **options)
    assert_same_bits(resumed, train(2, tmp_path / "whole", plan, **options)[0])
    assert train(1, tmp_path / "fewer", plan, resume=True, **options)[1].steps == 20


def test_ranks_share_streams_frozen_weights_and_any_optimizer(tmp_path):
    assert train(2, tmp_path / "run", open=True, stop=7)[1][:2] == (7, "callback")
    resumed, result = train(2, tmp_path / "run", open=True, resume=True)
    assert_same_bits(resumed, train(2, tmp_path / "whole", open=True)[0])
    expected, alone = train(1, tmp_path / "alone", {"accumulate": 2}, open=True)
    for param, wanted in zip(resumed, expected, strict=True):
        assert_close(param, wanted)
    assert result.valid_loss == pytest.approx(alone.valid_loss) and result.log[-1]["final_metrics"] == {"rank": 0}


def test_the_commands_train_one_model(corpus):  # noqa: F811
    Path("text").write_text(SENTENCES * 60, "utf-8")
    Path("lm.toml").write_text(SMALL.format("n_layers = 1"))
    for line in corpus, "train lm --text text --arch xl --config lm.toml --out lm":
        for flags in "--max-steps 12", "--max-steps 15 --resume":
            done = launch(2, "fastseq", *f"{line} {flags}".split())
            assert done.returncode == 0 and done.stderr.count("wrote") == done.stderr.count("an epoch") == 1
        done = launch(2, "fastseq", *line.split())
        assert done.returncode != 0 and done.stderr.count("already holds a run") == 1
    assert len(fastseq.Translator.load("run").translate(["a cat"])) == 1
    assert np.isfinite(fastseq.TextGenerator.load("lm").evaluate("text").loss)


def test_a_job_that_recovers_ends_well(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("retry.py").write_text("""
import contextlib, fastseq, mpi4py.MPI
for optimizer in None, fastseq.SGD():
    with contextlib.suppress(TypeError):
        plan = fastseq.TrainingPlan(max_steps=1)
        fastseq.fit(fastseq.Rnnlm(2, 2, 2), optimizer, [([[0]], [[1]])] * 2, plan, comm=mpi4py.MPI.COMM_WORLD)
""")
    done = launch(2, "retry")
    assert done.returncode == 0 and "stopped by steps" in done.stderr


def test_a_launcher_without_mpi4py(refusal, monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "2")
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    assert '".[mpi]"' in refusal("train lm --text none --out none")
