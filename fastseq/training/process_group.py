"""Process groups for data-parallel training. Every rank must make the same calls in the same order."""

import atexit
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from fastseq.backends.contract import Array
from fastseq.backends.cpu import threads
from fastseq.backends.devices import on_device_of, to_cpu, usable_cupy
from fastseq.extras import require
from fastseq.interrupts import Interrupted, Terminated
from fastseq.weights.moving import Device, mover

Result = TypeVar("Result")
MESSAGE_ELEMENTS = 1 << 24  # MPI uses 32-bit counts, and allocates scratch memory as large as a message
LAUNCHER_SIZES = "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"  # set by the MPICH family and by Open MPI
LAUNCHER_RANKS = "PMIX_RANK", "PMI_RANK"


class ProcessGroup:
    """A group of one process, and the base class for larger ones. Only rank 0 reads and writes the run's folder."""

    rank, size = 0, 1

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def run_on_rank_zero(self, work: Callable[[], Result]) -> Result:
        """Runs `work` on rank 0 only, and returns its result on every rank."""
        return work()

    def all_gather(self, value: Result) -> list[Result]:
        """Returns the list of all ranks' values on every rank."""
        return [value]

    def all_reduce(self, flat: Array) -> None:
        """Replaces each rank's array with the sum over all ranks, in place."""

    def broadcast(self, arrays: Sequence[Array]) -> None:
        """Overwrites each rank's arrays with those of rank 0."""

    def layout(self) -> str | None:
        """Describes how the ranks use the cores, or returns None for a single rank."""
        counts = self.all_gather(threads.get_num_threads())
        if self.size == 1:
            return None
        spread = f"{min(counts)}" if len(set(counts)) == 1 else f"{min(counts)} to {max(counts)}"
        line = f"{self.size} ranks x {spread} thread{'s' * (max(counts) > 1)}"
        if len(threads.allowed_cores()) == 1 < (os.cpu_count() or 1) // self.size:
            line += "; the launcher has bound each to one core, which Open MPI's --bind-to none undoes"
        return line

    def mover(self, device: Device) -> Callable[[Any], Any]:
        """Returns a function that moves a model to this rank's device. A host's ranks get its GPUs round-robin."""
        return mover(device)


class MpiProcessGroup(ProcessGroup):
    """Arrays are sent through host memory, because the MPI library may not support GPUs."""

    def __init__(self, comm: Any) -> None:
        self._mpi = require("mpi4py.MPI")
        if not isinstance(comm, self._mpi.Intracomm):
            raise TypeError(f"comm must be a communicator of mpi4py, not {type(comm).__name__}")
        self._comm, self.rank, self.size = comm, comm.rank, comm.size
        host = comm.Split_type(self._mpi.COMM_TYPE_SHARED)
        cores = threads.allowed_cores()
        self._local_rank, self.sharing_cores = host.rank, host.allgather(cores).count(cores)
        host.Free()

    def run_on_rank_zero(self, work: Callable[[], Result]) -> Result:
        result = work() if self.is_rank_zero else None
        shared = self._comm.bcast(result)
        return result if self.is_rank_zero else shared  # type: ignore[return-value]

    def all_gather(self, value: Result) -> list[Result]:
        return self._comm.allgather(value)

    def _send_in_chunks(self, flat: Array, send: Callable[[Array], None]) -> None:
        host = to_cpu(flat)
        for start in range(0, len(host), MESSAGE_ELEMENTS):
            send(host[start : start + MESSAGE_ELEMENTS])
        if host is not flat:
            flat[...] = on_device_of(flat, host)

    def all_reduce(self, flat: Array) -> None:
        self._send_in_chunks(flat, lambda part: self._comm.Allreduce(self._mpi.IN_PLACE, part))

    def broadcast(self, arrays: Sequence[Array]) -> None:
        if len(set(self.all_gather(tuple((x.shape, x.dtype.name) for x in arrays)))) > 1:
            raise ValueError("the ranks do not have the same model and optimizer")
        for x in arrays:
            self._send_in_chunks(flat := x.flatten(), self._comm.Bcast)
            x[...] = flat.reshape(x.shape)

    def mover(self, device: Device) -> Callable[[Any], Any]:
        if device == "cuda":
            cuda = usable_cupy().cuda
            cuda.Device(self._local_rank % cuda.runtime.getDeviceCount()).use()
        return mover(device)


def _abort(comm: Any, status: int) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    time.sleep(0.1)  # give mpiexec time to forward the output
    comm.Abort(status)


@contextmanager
def open_process_group(comm: Any) -> Iterator[ProcessGroup]:
    """Divides the cores among the ranks. After a failure it aborts the job at exit, or other ranks would hang."""
    if comm is None:
        yield ProcessGroup()
        return
    group, before = MpiProcessGroup(comm), threads.get_num_threads()
    atexit.unregister(_abort)  # the ranks have just synchronised, so any earlier failure is over
    if not os.environ.get("FASTSEQ_NUM_THREADS"):
        threads.set_num_threads(min(before, max(threads.usable_cores() // group.sharing_cores, 1)))
    try:
        yield group
    except BaseException as error:
        if group.size > 1 and not isinstance(error, Interrupted | Terminated):
            atexit.register(_abort, require("mpi4py.MPI").COMM_WORLD, 130 if type(error) is KeyboardInterrupt else 1)
        raise
    finally:
        threads.set_num_threads(before)


def _launched_size() -> int | None:
    """Returns how many processes the launcher started, or None if unknown: PMIx gives a rank but no size."""
    if sizes := [int(os.environ[name]) for name in LAUNCHER_SIZES if os.environ.get(name)]:
        return max(sizes)
    if any(name in os.environ for name in LAUNCHER_RANKS):
        return int(os.environ.get("SLURM_STEP_NUM_TASKS") or 0) or None
    return 1


def launched_comm() -> Any:
    """Returns the communicator of all processes started by `mpiexec` or `srun`, or None for a single process."""
    if (size := _launched_size()) == 1:
        return None
    try:
        world = require("mpi4py.MPI").COMM_WORLD
    except RuntimeError as error:  # mpi4py does not bundle an MPI library
        raise ImportError(f"mpi4py finds no MPI library ({error}); `pip install mpich` gives one") from None
    rank = max(int(os.environ.get(name) or 0) for name in LAUNCHER_RANKS)
    if world.size != (size or world.size) or world.size <= rank:
        started = size or f"over {rank}"
        raise OSError(f"{started} processes were started, but mpi4py sees {world.size}: it uses another MPI library")
    return world if world.size > 1 else None
