"""Each task of `finetune`, against the trainer that people use for it. All start from the same weights and examples."""

import dataclasses
import functools

import numpy as np
import pytest

import fastseq
from benchmarks.tasks.cases import CASES, STEPS, WARM_UP, TaskJob, prepare
from benchmarks.timing import record, require_package, timed_by_worker
from benchmarks.worker import Worker
from fastseq.backends.cpu.precision import has_bf16

PAIRS = [
    (task, library)
    for task, case in CASES.items()
    for library in ("fastseq", "fastseq-bf16", case.peer, f"{case.peer}-amp16", f"{case.peer}-pure16")
    if case.head is None or not library.endswith("pure16")
]
ERROR = 1e-3  # of each loss and each output, in float32 without dropout
MEAN_LOSS_ERROR = 0.15  # with other batches, dropout masks and rounding. It is only meant to catch other work.


@pytest.fixture(scope="module")
def expected(pytestconfig, tmp_path_factory):
    """Returns a task's job, how it trains in fastseq's float32, and the folder that this wrote."""

    @functools.lru_cache(maxsize=1)
    def prepared(task, has_dropout):
        folder = tmp_path_factory.mktemp("task")
        is_tiny = pytestconfig.getoption("tiny")
        start, rows = prepare(CASES[task], folder, is_tiny, has_dropout)
        library = "reference" if is_tiny else "fastseq"
        job = TaskJob(
            library, task, start, rows, fastseq.get_num_threads(), not (has_dropout and CASES[task].is_grouped)
        )
        with Worker(job) as worker:
            return job, worker.ask("train", STEPS, folder / "tuned"), folder / "tuned"

    return prepared


def require_peer(task, pytestconfig):
    if pytestconfig.getoption("tiny"):
        pytest.skip("the other libraries run only the real models")
    require_package(CASES[task].peer.replace("-", "_"))


@pytest.mark.parametrize("task", CASES)
def test_same_results(task, expected, pytestconfig, tmp_path):
    """Every step has the same loss in the other library, which also gives the same outputs from fastseq's folder."""
    require_peer(task, pytestconfig)
    job, trained, folder = expected(task, False)
    with Worker(job) as ours, Worker(dataclasses.replace(job, library=CASES[task].peer)) as theirs:
        outputs = ours.ask("outputs", folder)
        assert outputs.size
        np.testing.assert_allclose(theirs.ask("outputs", folder), outputs, rtol=0, atol=ERROR)
        losses, _ = theirs.ask("train", STEPS, tmp_path / "out")
    print(f"the losses of {task} differ by at most {np.abs(np.subtract(losses, trained.losses)).max():.1e}")
    np.testing.assert_allclose(losses, trained.losses, rtol=0, atol=ERROR)


@timed_by_worker
@pytest.mark.parametrize(("task", "library"), PAIRS)
def test_task(benchmark, task, library, expected, pytestconfig, tmp_path):
    """As in an ordinary run, the models have their checkpoints' dropout, and fastseq does not group by length."""
    case = CASES[task]
    if library.endswith("16") and (not has_bf16() or pytestconfig.getoption("tiny")):
        pytest.skip("bfloat16 is for the real models, on a processor that has it")
    if not library.startswith("fastseq"):
        require_peer(task, pytestconfig)
    job, trained, _ = expected(task, True)
    losses, ends = trained
    if library != job.library:
        with Worker(dataclasses.replace(job, library=library)) as worker:
            losses, ends = worker.ask("train", case.timed_steps, tmp_path / "out")
            assert not library.startswith("fastseq") or worker.ask("kernel_calls") > 0

    seconds = (ends[case.timed_steps - 1] - ends[WARM_UP - 1]) / (case.timed_steps - WARM_UP)
    record(benchmark, lambda: max(seconds, 1e-6), case.title)
    error = abs(np.mean(losses) - np.mean(trained.losses[: len(losses)]))
    benchmark.extra_info["error"] = error
    assert error <= (ERROR if library == "fastseq" else MEAN_LOSS_ERROR)
    benchmark.extra_info["checked"] = True
