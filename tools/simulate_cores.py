"""Simulated speed-ups on more cores than this machine has.

A step is planned for P threads and run on one, with each task timed. Those times are dealt out to P virtual cores as
the pool would deal them, and the time outside jobs is added. Meeting, waking and shared bandwidth are left out, and a
task finds the cache as the one before it left it. So the figures are ceilings, not measurements.

python -m tools.simulate_cores [--jobs] [WORKLOAD ...]
"""

import argparse
import heapq
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import fastseq
from benchmarks import with_layers
from benchmarks.workloads import WORKLOADS, Data
from fastseq.backends.cpu import _fastseq_kernels as kernels

NAMES = "better_rnnlm", "transformer", "rnnlm", "decoding", "cbow"
CORES = 2, 4, 8, 16
ROUNDS = 7


class Job(NamedTuple):
    kind: int  # the same for the jobs of one function
    cycles: float  # as the op estimated them
    threads: int
    seconds: np.ndarray  # of each task


class Trace(NamedTuple):
    jobs: list[Job]
    outside: float  # seconds


def decoding() -> Callable[[], Any]:
    """The next token of one sequence, in a model of distilgpt2's shape."""
    model = fastseq.GPT(50257, d_model=768, n_heads=12, n_layers=6, d_ff=3072, max_len=1024, init_std=0)
    for param in model.params:
        param.fill(0.01)
    state = model.start_decoding(np.zeros((1, 64), int))
    return lambda: state.likeliest([0], 1)


def step_of(name: str) -> Callable[[], Any]:
    """Past its first calls, which differ."""
    step = decoding() if name == "decoding" else getattr(with_layers, WORKLOADS[name])(**getattr(Data(), name)())
    for _ in range(3 if name == "decoding" else 1):
        step()
    return step


def traced(step: Callable[[], Any], threads: int) -> Trace:
    seconds = 0.0

    def timed() -> None:
        nonlocal seconds
        began = time.perf_counter()
        step()
        seconds = time.perf_counter() - began

    fastseq.set_num_threads(threads)
    log = np.empty(1 << 20)
    log = log[: kernels.trace(timed, log)]
    jobs = []
    while len(log):
        kind, cycles, wanted, count = log[:4]
        own, log = np.split(log[4:], [int(count)])
        jobs.append(Job(int(kind), cycles, int(wanted), own))
    return Trace(jobs, seconds - sum(job.seconds.sum() for job in jobs))


def alike(jobs: list[Job]) -> list[list[Job]]:
    """Those of one function that are cut in the same way, as the turns of a recurrence are."""
    groups = defaultdict(list)
    for job in jobs:
        groups[job.kind, job.threads, len(job.seconds)].append(job)
    return list(groups.values())


def dealt(job: Job) -> float:
    """Its seconds, if each thread begins on its own run of the tasks and then takes from the following ones."""
    threads = min(job.threads, len(job.seconds))
    runs = [list(run[::-1]) for run in np.array_split(job.seconds, threads)]
    free_at = [(0.0, seat) for seat in range(threads)]
    for _ in job.seconds:
        now, seat = heapq.heappop(free_at)
        run = next(run for run in runs[seat:] + runs[:seat] if run)
        heapq.heappush(free_at, (now + run.pop(), seat))
    return max(free_at)[0]


def steadied(traces: list[Trace]) -> Trace:
    """Each task's median, since one that was interrupted would hold up all the virtual cores."""
    usual = statistics.mode(len(trace.jobs) for trace in traces)  # only some steps are clipped
    same_jobs = zip(*(trace.jobs for trace in traces if len(trace.jobs) == usual), strict=True)
    jobs = [same[0]._replace(seconds=np.median([job.seconds for job in same], axis=0)) for same in same_jobs]
    return Trace(jobs, float(np.median([trace.outside for trace in traces])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--jobs", action="store_true", help="also list the jobs that take longest on the most cores")
    options = parser.parse_args()
    print(f"{'simulated':14} {'outside jobs':>12}", *(f"{cores:2} cores" for cores in CORES))
    for name in options.names:
        step = step_of(name)
        rounds = [[traced(step, threads) for threads in (1, *CORES)] for _ in range(ROUNDS)]
        alone, *shared = map(steadied, map(list, zip(*rounds, strict=True)))
        whole, *times = (trace.outside + sum(map(dealt, trace.jobs)) for trace in (alone, *shared))
        print(f"{name:14} {alone.outside / whole:12.1%}", *(f"{whole / own:7.1f}x" for own in times), flush=True)
        for group in sorted(alike(shared[-1].jobs), key=lambda jobs: -sum(map(dealt, jobs)))[: 8 * options.jobs]:
            cut = f"{len(group):4} x {len(group[0].seconds):4} tasks on {group[0].threads:2} threads"
            work = sum(job.seconds.sum() for job in group) / whole
            wait = sum(map(dealt, group)) / times[-1]
            print(f"    {group[0].kind:8x} {cut}: {work:5.1%} of the work, {wait:5.1%} of the time")


if __name__ == "__main__":
    main()
