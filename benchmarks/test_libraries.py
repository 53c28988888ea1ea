"""Each workload in each library that is at hand, timed and then checked against the reference backend."""

import functools
import os

import numpy as np
import pytest

from benchmarks.layer_job import LayerJob
from benchmarks.timing import require_package, time_steps, timed_by_worker
from benchmarks.worker import Worker
from benchmarks.workloads import WORKLOADS
from fastseq.backends.cpu.precision import has_bf16

LIBRARIES = ["fastseq", "torch", "torch.compile", "jax", "book", "reference"]
LIBRARIES += ["fastseq-bf16", "torch-bf16", "fastseq-1"]  # the last has one thread
LARGE = "better_rnnlm", "transformer"


@functools.lru_cache(maxsize=1)
def expected_results(workload):
    with Worker(LayerJob("reference", workload)) as worker:
        return worker.ask("results")


def require(library, workload):
    if library == "fastseq-1" and workload not in LARGE:
        pytest.skip("one thread is timed for the two large models")
    if library == "book" and not os.environ.get("BOOK_DIR"):
        pytest.skip("BOOK_DIR does not name a checkout of the book's code")
    if library == "book" and WORKLOADS[workload] in ("attention", "transformer"):
        pytest.skip("the book has no such layer")
    if workload == "sparse_cbow" and library in ("book", "torch.compile"):
        pytest.skip("it has no sparse update")
    if library == "jax" and WORKLOADS[workload] in ("attention_seq2seq", "cbow"):
        pytest.skip("it is not written in JAX")
    if library.endswith("bf16") and not (has_bf16() and workload in LARGE):
        pytest.skip("bfloat16 is timed for the two large models, on a processor with AVX-512 BF16")
    package = library.removesuffix("-bf16").partition(".")[0]
    if package in ("torch", "jax"):
        require_package(package)


@timed_by_worker
@pytest.mark.parametrize(("workload", "library"), [(w, library) for w in WORKLOADS for library in LIBRARIES])
def test_step(benchmark, workload, library):
    require(library, workload)
    with Worker(LayerJob(library, workload)) as worker:
        time_steps(benchmark, worker, workload)
        tolerance = 5e-2 if library.endswith("bf16") else 1e-4
        for result, wanted in zip(worker.ask("results"), expected_results(workload), strict=True):
            np.testing.assert_allclose(result, wanted, rtol=0, atol=tolerance * np.abs(wanted).max(), equal_nan=False)
        if library in ("fastseq", "reference"):
            assert (worker.ask("kernel_calls") > 0) == (library == "fastseq")
        benchmark.extra_info["checked"] = True
