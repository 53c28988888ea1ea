"""Lets pytest-benchmark record the times that a worker process measures."""

import importlib.util
from collections.abc import Callable
from functools import partial

import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from benchmarks.worker import Worker

SECONDS_EACH = 2
LONG_STEP = 0.5  # seconds. Such a step gets fewer rounds.


class WorkerClock:
    """A timer that advances by the time that the worker measured."""

    seconds = 0.0

    @classmethod
    def read(cls) -> float:
        return cls.seconds


timed_by_worker = pytest.mark.benchmark(timer=WorkerClock.read)


def require_package(name: str) -> None:
    if not importlib.util.find_spec(name):
        pytest.skip(f"{name} is not installed; `make peers` installs it")


def record(benchmark: BenchmarkFixture, measure: Callable[[], float], group: str, rounds: int = 1) -> None:
    """Records the seconds that each call of `measure` returns."""

    def advance() -> None:
        WorkerClock.seconds += measure()

    benchmark.group = group
    benchmark.pedantic(advance, rounds=rounds)


def time_steps(benchmark: BenchmarkFixture, worker: Worker, group: str) -> None:
    measure = partial(worker.ask, "timed_step")
    measure()  # the first step also loads and compiles
    if not benchmark.disabled and (seconds := measure()) < LONG_STEP:
        record(benchmark, measure, group, max(int(SECONDS_EACH / seconds), 5))
    else:
        record(benchmark, measure, group, 3)
    benchmark.extra_info["peak_megabytes"] = worker.ask("peak_megabytes")  # before the check adds to it
