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
LOSS_ERROR = 1e-3  # in float32
ROUNDED_LOSS_ERROR = 0.1  # of the first loss in bfloat16, which is only meant to catch other work


@pytest.fixture(scope="module")
def expected(pytestconfig, tmp_path_factory):
    """Returns a task's job, its losses in fastseq's float32, the folder that those wrote, and its outputs there."""

    @functools.lru_cache(maxsize=1)
    def prepared(task):
        folder = tmp_path_factory.mktemp("task")
        is_tiny = pytestconfig.getoption("tiny")
        start, rows = prepare(CASES[task], folder, is_tiny)
        job = TaskJob("reference" if is_tiny else "fastseq", task, start, rows, fastseq.get_num_threads())
        with Worker(job) as worker:
            trained = worker.ask("train", STEPS, folder / "tuned")
            return job, trained, folder / "tuned", worker.ask("outputs", folder / "tuned")

    return prepared


@timed_by_worker
@pytest.mark.parametrize(("task", "library"), PAIRS)
def test_task(benchmark, task, library, expected, pytestconfig, tmp_path):
    case = CASES[task]
    if pytestconfig.getoption("tiny") and library != "fastseq":
        pytest.skip("only the real models run in the other libraries and precisions")
    if library.endswith("16") and not has_bf16():
        pytest.skip("this processor has no fast bfloat16")
    if not library.startswith("fastseq"):
        require_package(case.peer.replace("-", "_"))
    job, wanted, folder, outputs = expected(task)
    is_float32 = not library.endswith("16")

    with Worker(dataclasses.replace(job, library=library)) as worker:
        if library == job.library:
            losses, ends = wanted
        else:
            losses, ends = worker.ask("train", STEPS if is_float32 else case.timed_steps, tmp_path / "out")
        if library != "fastseq-bf16":  # the others all load the result in float32
            assert outputs.size
            np.testing.assert_allclose(worker.ask("outputs", folder), outputs, rtol=0, atol=1e-3)
        if library.startswith("fastseq"):
            assert worker.ask("kernel_calls") > 0

    seconds = (ends[case.timed_steps - 1] - ends[WARM_UP - 1]) / (case.timed_steps - WARM_UP)
    record(benchmark, lambda: max(seconds, 1e-6), case.title)
    errors = np.abs(np.subtract(losses, wanted.losses[: len(losses)]))
    benchmark.extra_info["error"] = float(errors.max())
    assert errors.max() <= LOSS_ERROR if is_float32 else errors[0] <= ROUNDED_LOSS_ERROR
    benchmark.extra_info["checked"] = True
