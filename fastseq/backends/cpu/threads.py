"""How many threads the kernels may use."""

import math
import os
from numbers import Integral
from pathlib import Path

from fastseq.backends.cpu import _fastseq_kernels as kernels


def set_num_threads(n: int) -> None:
    """Sets how many threads the kernels use, the caller included. Results do not depend on it."""
    if not isinstance(n, Integral) or isinstance(n, bool):
        raise TypeError(f"n must be an integer, not {type(n).__name__}")
    if not 1 <= int(n) <= kernels.MAX_THREADS:
        raise ValueError(f"n must be from 1 to {kernels.MAX_THREADS}, not {n}")
    kernels.set_threads(int(n))


def get_num_threads() -> int:
    """How many threads the kernels use, the caller included."""
    return kernels.get_threads()


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:  # no such controller, or not Linux
        return []


def cgroup_cores(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> float:
    """The tightest CPU quota, in cores, on this process's control group or any above it."""
    cores = math.inf
    for line in _words(membership):  # "id:controllers:/group"; version 2 names no controllers
        controllers, _, name = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(name.lstrip("/"))
        for folder in (root / controllers / path for path in (group, *group.parents)):
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            limit = [word for file in files for word in _words(folder / file)]
            if len(limit) == 2 and limit[0].isdecimal():  # "max" and -1 mean none
                cores = min(cores, int(limit[0]) / int(limit[1]))
    return cores


def allowed_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    return math.ceil(min(len(allowed_cores()), cgroup_cores(), kernels.MAX_THREADS))


def _initial_threads() -> int:
    if wanted := os.environ.get("FASTSEQ_NUM_THREADS"):
        if not (wanted.isdecimal() and 1 <= int(wanted) <= kernels.MAX_THREADS):
            raise ValueError(f"FASTSEQ_NUM_THREADS={wanted!r} must be a whole number from 1 to {kernels.MAX_THREADS}")
        return int(wanted)
    return usable_cores()


set_num_threads(_initial_threads())
