"""Times one workload in one library, and prints the time and a summary of the results as a line of JSON."""

import argparse
import json
import os
import statistics
import sys
from pathlib import Path

import numpy as np

from benchmarks.checkpoints.cases import Case, Padded
from benchmarks.checkpoints.job import CheckpointJob
from benchmarks.gpu.rows import OURS, ROWS
from benchmarks.layer_job import LayerJob
from benchmarks.worker import Job
from benchmarks.workloads import WORKLOADS

WARM_UP_STEPS = 2
LEAST_STEPS = 3
SECONDS = 1.0
PROJECTIONS = 4


def checkpoint_job(workload: str, library: str, model: str, tiny: bool, device: str) -> CheckpointJob:
    vocab_size = json.loads(Path(model, "config.json").read_bytes())["vocab_size"]
    ids = np.random.default_rng(0).integers(0, vocab_size, (4, 9 if tiny else 129))
    if workload == "lora":
        case = Case(ROWS[workload].title, "lora", model, "texts", ())
        inputs = Padded(ids[:, :-1], np.ones_like(ids[:, 1:], bool), ids[:, 1:])
    else:
        case = Case(ROWS[workload].title, "generate", model, "short_prompt", (), new_tokens=8 if tiny else 64)
        inputs = ids[0, :4].tolist()
    return CheckpointJob(library, case, inputs, len(os.sched_getaffinity(0)), device)


def summary(result: object) -> list[float]:
    """The norm, and some random projections. An error in the result moves each of those by about its own norm."""
    x = np.ravel(result).astype(np.float64)
    random = np.random.default_rng(0)
    return [float(np.linalg.norm(x)), *(float(x @ random.uniform(-2, 2, x.size)) for _ in range(PROJECTIONS))]


def peak_megabytes(library: str) -> float:
    """What the library's allocator has taken from the GPU. Neither gives any back by itself."""
    if library in (OURS, "book"):
        return sys.modules["cupy"].get_default_memory_pool().total_bytes() / 1e6
    return sys.modules["torch"].cuda.max_memory_reserved() / 1e6


def step_seconds(job: Job, least_seconds: float) -> float:
    for _ in range(WARM_UP_STEPS):
        job.step()
    times = [job.timed_step() for _ in range(LEAST_STEPS)]
    total = sum(times)
    while total < least_seconds:
        times.append(job.timed_step())
        total += times[-1]
    return statistics.median(times)


def measure(workload: str, library: str, model: str, tiny: bool, device: str = "cuda") -> dict[str, object]:
    if workload in WORKLOADS:
        job = LayerJob(library, workload, device, tiny)
        results = job.results()
    else:
        job = checkpoint_job(workload, library, model, tiny, device)
        results = job.result() if workload == "lora" else [job.result()]  # the loss and the count that train, or ids
    seconds = step_seconds(job, 0 if tiny else SECONDS)
    return {"seconds": seconds, "megabytes": peak_megabytes(library), "results": list(map(summary, results))}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=ROWS)
    parser.add_argument("library")
    parser.add_argument("model", help="the folder that benchmarks.gpu.random_model wrote")
    parser.add_argument("--tiny", action="store_true")
    print(json.dumps(measure(**vars(parser.parse_args()))))
