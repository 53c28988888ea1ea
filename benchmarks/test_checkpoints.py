"""Fine-tuning and running pretrained models in each library, checked against the reference backend in float32."""

import dataclasses
import difflib
import functools

import numpy as np
import pytest

import fastseq
from benchmarks.checkpoints.cases import CASES, GENERATING, TRAINING
from benchmarks.checkpoints.inputs import Inputs, TinyInputs
from benchmarks.checkpoints.job import CheckpointJob
from benchmarks.timing import require_package, time_steps, timed_by_worker
from benchmarks.worker import Worker
from fastseq.backends.cpu.precision import has_bf16

OURS = "fastseq", "fastseq-bf16"
PAIRS = [(name, library) for name, case in CASES.items() for library in (*OURS, *case.peers)]
# The largest error that passes, by the kind of result and the precision. Rounded weights must give other results, so
# their limits are only meant to catch a library that does other work.
LIMITS = {
    "loss": {"float32": 1e-4, "16bit": 0.02, "int8": 0.02},  # relative
    "array": {"float32": 1e-3, "16bit": 0.1, "int8": 0.5},  # the norm of the difference, relative
    "tokens": {"float32": 0.01, "16bit": 0.05, "int8": 0.1, "int4": 0.7},  # the mean logit below the greedy token's
    "text": {"float32": 0.1, "16bit": 0.2, "int8": 0.2},  # the share of tokens that differ; beam searches end apart
}


@pytest.fixture(scope="module")
def reference(pytestconfig, tmp_path_factory):
    """Returns a case's job for the reference backend, and that job's result."""

    @functools.lru_cache(maxsize=1)
    def prepared(case):
        source = (TinyInputs if pytestconfig.getoption("tiny") else Inputs)(case.model, tmp_path_factory.mktemp("case"))
        inputs = getattr(source, case.inputs)()
        job = CheckpointJob(
            "reference", dataclasses.replace(case, model=source.model), inputs, fastseq.get_num_threads()
        )
        if case.work in GENERATING:
            return job, None
        with Worker(job) as worker:
            return job, worker.ask("result")

    return lambda case: prepared(dataclasses.replace(case, weights="float32", peers=()))


def error_of(result, expected, reference_job):
    """Returns the kind of result, and how far it is from the reference backend's."""
    case = reference_job.case
    if case.work in TRAINING:
        assert result[1] == expected[1], "another number of weights trains"
        return "loss", abs(result[0] / expected[0] - 1)
    if case.work in GENERATING:  # after one near-tie, two correct texts differ throughout
        assert len(result) == case.new_tokens
        with Worker(reference_job) as worker:
            return "tokens", worker.ask("shortfall", result)
    if isinstance(expected, list):
        assert expected
        return "text", 1 - difflib.SequenceMatcher(None, result, expected, autojunk=False).ratio()
    return "array", float(np.linalg.norm(result - expected) / np.linalg.norm(expected))


@timed_by_worker
@pytest.mark.parametrize(("workload", "library"), PAIRS)
def test_checkpoint(benchmark, workload, library, reference, pytestconfig):
    case = CASES[workload]
    if library.endswith("bf16") and not has_bf16():
        pytest.skip("this processor has no fast bfloat16")
    if library not in OURS:
        if pytestconfig.getoption("tiny"):
            pytest.skip("the other libraries run only the real models")
        require_package(library.partition("-")[0].replace(".", "_"))
    reference_job, expected = reference(case)
    weights = "float32" if case.weights == "bfloat16" else case.weights  # they have the same values
    if library not in OURS:
        case = dataclasses.replace(case, weights=weights)  # its settings say whether it uses 16 bits
    job = dataclasses.replace(
        reference_job, library=library, case=dataclasses.replace(case, model=reference_job.case.model)
    )
    if library not in OURS:
        with Worker(job) as worker:
            worker.ask("convert")

    with Worker(job) as worker:
        result = worker.ask("result")
        time_steps(benchmark, worker, workload)
        if case.work in TRAINING:
            assert worker.ask("result")[0] < result[0], "training did not lower the loss"
        if library in OURS:
            assert worker.ask("kernel_calls") > 0

    kind, error = error_of(result, expected, reference_job)
    has_16_bit_cache = library.startswith("llama.cpp") or (case.weights == "bfloat16" and case.work in GENERATING)
    is_rounded = case.weights == "bfloat16" and pytestconfig.getoption("tiny")  # a tiny model is stored in float32
    is_16_bit = weights == "float32" and ("16" in library or has_16_bit_cache or is_rounded)
    benchmark.extra_info["error"] = error
    assert error <= LIMITS[kind]["16bit" if is_16_bit else weights]
    benchmark.extra_info["checked"] = True
