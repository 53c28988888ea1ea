"""The processes that train one model together. Every rank makes the same calls, in the same order."""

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
from fastseq.training.interrupts import Interrupted, Terminated
from fastseq.weights.moving import Device, mover

Result = TypeVar("Result")
MESSAGE_ELEMENTS = 1 << 24  # MPI counts in 32 bits, and takes scratch memory as large as a message
LAUNCHER_SIZES = "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"  # as MPICH's kin and Open MPI set them
LAUNCHER_RANKS = "PMIX_RANK", "PMI_RANK"


class Team:
    """One process. Rank 0 leads: it alone reads and writes the run's folder."""

    rank, size = 0, 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def from_leader(self, work: Callable[[], Result]) -> Result:
        """The leader alone does the work, and every rank gets its result."""
        return work()

    def gather(self, value: Result) -> list[Result]:
        """Every rank's value, on every rank."""
        return [value]

    def add_up(self, flat: Array) -> None:
        """Each rank's array becomes the sum of them all."""

    def copy_leaders(self, arrays: Sequence[Array]) -> None:
        """Each rank's arrays become the leader's."""

    def layout(self) -> str | None:
        """A line on how several ranks use the cores."""
        counts = self.gather(threads.get_num_threads())
        if self.size == 1:
            return None
        spread = f"{min(counts)}" if len(set(counts)) == 1 else f"{min(counts)} to {max(counts)}"
        line = f"{self.size} ranks x {spread} thread{'s' * (max(counts) > 1)}"
        if len(threads.allowed_cores()) == 1 < (os.cpu_count() or 1) // self.size:
            line += "; the launcher has bound each to one core, which Open MPI's --bind-to none undoes"
        return line

    def mover(self, device: Device) -> Callable[[Any], Any]:
        """What puts a model on this rank's device. The ranks of a host take its GPUs in turn."""
        return mover(device)


class MpiTeam(Team):
    """Arrays travel through the host, since an MPI library may not know of GPUs."""

    def __init__(self, comm: Any) -> None:
        self._mpi = require("mpi4py.MPI")
        if not isinstance(comm, self._mpi.Intracomm):
            raise TypeError(f"comm must be a communicator of mpi4py, not {type(comm).__name__}")
        self._comm, self.rank, self.size = comm, comm.rank, comm.size
        host = comm.Split_type(self._mpi.COMM_TYPE_SHARED)
        cores = threads.allowed_cores()
        self._place_on_host, self.sharing_cores = host.rank, host.allgather(cores).count(cores)
        host.Free()

    def from_leader(self, work: Callable[[], Result]) -> Result:
        result = work() if self.leads else None
        shared = self._comm.bcast(result)
        return result if self.leads else shared  # type: ignore[return-value]

    def gather(self, value: Result) -> list[Result]:
        return self._comm.allgather(value)

    def _in_messages(self, flat: Array, send: Callable[[Array], None]) -> None:
        host = to_cpu(flat)
        for start in range(0, len(host), MESSAGE_ELEMENTS):
            send(host[start : start + MESSAGE_ELEMENTS])
        if host is not flat:
            flat[...] = on_device_of(flat, host)

    def add_up(self, flat: Array) -> None:
        self._in_messages(flat, lambda part: self._comm.Allreduce(self._mpi.IN_PLACE, part))

    def copy_leaders(self, arrays: Sequence[Array]) -> None:
        if len(set(self.gather(tuple((x.shape, x.dtype.name) for x in arrays)))) > 1:
            raise ValueError("the ranks do not have the same model and optimizer")
        for x in arrays:
            self._in_messages(flat := x.flatten(), self._comm.Bcast)
            x[...] = flat.reshape(x.shape)

    def mover(self, device: Device) -> Callable[[Any], Any]:
        if device == "cuda":
            cuda = usable_cupy().cuda
            cuda.Device(self._place_on_host % cuda.runtime.getDeviceCount()).use()
        return mover(device)


def _abort(comm: Any, status: int) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    time.sleep(0.1)  # for mpiexec to pass the message on
    comm.Abort(status)


@contextmanager
def working_together(comm: Any) -> Iterator[Team]:
    """Divides the cores. After a failure this process aborts the job as it exits, or the others would wait for ever."""
    if comm is None:
        yield Team()
        return
    team, before = MpiTeam(comm), threads.get_num_threads()
    atexit.unregister(_abort)  # the ranks have met, so they are in step again after any earlier failure
    if not os.environ.get("FASTSEQ_NUM_THREADS"):
        threads.set_num_threads(min(before, max(threads.usable_cores() // team.sharing_cores, 1)))
    try:
        yield team
    except BaseException as error:
        if team.size > 1 and not isinstance(error, Interrupted | Terminated):
            atexit.register(_abort, require("mpi4py.MPI").COMM_WORLD, 130 if type(error) is KeyboardInterrupt else 1)
        raise
    finally:
        threads.set_num_threads(before)


def _launched_size() -> int | None:
    """How many processes the launcher started. PMIx gives a rank, and no size."""
    if sizes := [int(os.environ[name]) for name in LAUNCHER_SIZES if os.environ.get(name)]:
        return max(sizes)
    if any(name in os.environ for name in LAUNCHER_RANKS):
        return int(os.environ.get("SLURM_STEP_NUM_TASKS") or 0) or None
    return 1


def launched_comm() -> Any:
    """The communicator of all the processes that `mpiexec` or `srun` started, or None if there is only this one."""
    if (size := _launched_size()) == 1:
        return None
    try:
        world = require("mpi4py.MPI").COMM_WORLD
    except RuntimeError as error:  # mpi4py holds no MPI of its own
        raise ImportError(f"mpi4py finds no MPI library ({error}); `pip install mpich` gives one") from None
    rank = max(int(os.environ.get(name) or 0) for name in LAUNCHER_RANKS)
    if world.size != (size or world.size) or world.size <= rank:
        started = size or f"over {rank}"
        raise OSError(f"{started} processes were started, but mpi4py sees {world.size}: it uses another MPI library")
    return world if world.size > 1 else None
