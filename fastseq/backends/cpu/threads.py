"""Controls how many threads the kernels may use."""

import math
import os
from numbers import Integral

from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu.allowance import cgroup_cores
from fastseq.backends.cpu.topology import cache_share, physical_cores
from fastseq.environment import bad_variable


def set_num_threads(n: int) -> None:
    """Set the number of threads that the CPU kernels use.

    Results are the same, bit for bit, with any number of threads.

    Parameters
    ----------
    n : int
        From 1 to 256, including the calling thread.

    See Also
    --------
    get_num_threads

    Notes
    -----
    The environment variable ``FASTSEQ_NUM_THREADS`` sets the initial value. Without it, fastseq uses the physical cores
    that the CPU affinity and the cgroup quota allow, but no more than ``OMP_NUM_THREADS`` if that is set. Only on Linux
    can it tell physical cores from their hardware threads.

    threadpoolctl 3.2 or later also controls the number, with ``user_api="fastseq"``.
    """
    if not isinstance(n, Integral) or isinstance(n, bool):
        raise TypeError(f"n must be an integer, not {type(n).__name__}")
    if not 1 <= int(n) <= kernels.MAX_THREADS:
        raise ValueError(f"n must be from 1 to {kernels.MAX_THREADS}, not {n}")
    kernels.set_threads(int(n))


def get_num_threads() -> int:
    """Return the number of threads that the CPU kernels use, including the calling thread.

    See Also
    --------
    set_num_threads
    """
    return kernels.get_threads()


def allowed_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """Counts physical cores. A lone core with two threads counts as two, since a VM may report two cores that way."""
    allowed = allowed_cores()
    cores = max(len(physical_cores(allowed)), min(len(allowed), 2))
    return math.ceil(min(cores, cgroup_cores(), kernels.MAX_THREADS))


def _initial_threads() -> int:
    if wanted := os.environ.get("FASTSEQ_NUM_THREADS"):
        if not (wanted.isdecimal() and 1 <= int(wanted) <= kernels.MAX_THREADS):
            raise bad_variable(f"FASTSEQ_NUM_THREADS={wanted!r} must be a whole number from 1 to {kernels.MAX_THREADS}")
        return int(wanted)
    # joblib and schedulers set this for every library. It may list a count for each level of nesting.
    shared = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(usable_cores(), int(shared) if shared.isdecimal() and int(shared) else kernels.MAX_THREADS)


set_num_threads(_initial_threads())
if _share := cache_share(physical_cores(allowed_cores())):
    kernels.set_cache_bytes(_share)
