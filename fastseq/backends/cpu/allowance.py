"""Finds the CPU and memory limits that a container or a scheduler has set on this process."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

MEMBERSHIP = Path("/proc/self/cgroup")
ROOT = Path("/sys/fs/cgroup")


def words_of(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:  # no such controller, or not Linux
        return []


def _limits(controller: str, old_files: list[str], new_file: str, membership: Path, root: Path) -> Iterator[list[int]]:
    """Yields the numbers of each limit that is set on this process's cgroup or on any of its ancestors."""
    for line in words_of(membership):  # "id:controllers:/group"; version 2 names no controllers
        controllers, _, name = line.partition(":")[2].partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        group = Path(name.lstrip("/"))
        for folder in (root / controllers / path for path in (group, *group.parents)):
            words = [word for file in (old_files if controllers else [new_file]) for word in words_of(folder / file)]
            if len(words) == len(old_files) and words[0].isdecimal():  # "max" and -1 mean no limit
                yield list(map(int, words))


def cgroup_cores(membership: Path = MEMBERSHIP, root: Path = ROOT) -> float:
    """Returns the tightest CPU quota, in cores."""
    quotas = _limits("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], "cpu.max", membership, root)
    return min((quota / period for quota, period in quotas), default=math.inf)


def usable_memory(membership: Path = MEMBERSHIP, root: Path = ROOT) -> float:
    """Returns the limit in bytes. Windows reports none, but refuses an allocation that it cannot back."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
    limits = _limits("memory", ["memory.limit_in_bytes"], "memory.max", membership, root)
    return min([physical, *(size for (size,) in limits)])
