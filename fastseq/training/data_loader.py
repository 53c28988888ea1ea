"""Loads the batches of each training step from a list, a stream, or a function of the epoch."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fastseq.data.batches import Batch
from fastseq.training.plan import TrainingPlan
from fastseq.training.process_group import ProcessGroup
from fastseq.training.progress import Progress
from fastseq.training.steps import as_batch, copied_batch

_END = object()


class Shard(NamedTuple):
    own: list[Batch]  # this rank's batches of a step
    total: int  # the number of batches in that step, over all ranks


def is_list(batches: Any) -> bool:
    return hasattr(batches, "__getitem__") and hasattr(batches, "__len__")


def check_batches(name: str, batches: Any) -> None:
    if is_list(batches):
        if len(batches) == 0:
            raise ValueError(f"{name} holds no batch")
    elif not isinstance(batches, Iterable):
        raise TypeError(f"{name} must be a list or another iterable of batches, not {type(batches).__name__}")


def shard_indices(first: int, length: int, per_step: int, group: ProcessGroup, contiguous: bool) -> range:
    """Returns this rank's batch indices: interleaved with other ranks', or contiguous for a stateful model."""
    if not contiguous:
        return range(first + group.rank, min(first + per_step, length), group.size)
    shard_length = -(-length // group.size)
    shard = range(length)[group.rank * shard_length :][:shard_length]
    return shard[first // group.size :][: per_step // group.size]


class DataLoader:
    """Gives each rank its shard of a step. `plan.accumulate` counts the batches of all ranks, and `in_order` turns off
    shuffling for a model that carries a recurrent state.

    NumPy's global RNG is seeded before the caller's code runs, so that the code gives the same batches on every rank
    and after resuming. A stream is never read ahead of the step that needs it.
    """

    def __init__(self, batches: Any, plan: TrainingPlan, group: ProcessGroup, in_order: bool) -> None:
        self._source = batches
        self._plan = plan
        self._group = group
        self._in_order = in_order
        self.is_one_shot = isinstance(batches, Iterator) and not callable(batches) and not is_list(batches)
        if not callable(batches):
            check_batches("batches", batches)
        if self.is_one_shot and (plan.max_epochs or 1) > 1:
            raise ValueError(
                f"max_epochs is {plan.max_epochs}, but batches is an iterator, which is exhausted after one epoch; "
                "pass a function of the epoch that makes it"
            )
        self.length: int | None = None  # the number of batches in the current epoch, if known
        self._batches: Any = None  # the batches of the current epoch
        self._order: list[int] | None = None  # the shuffled order of a list's batches
        self._stream: Iterator[Any] | None = None
        self._read = 0  # how many batches have been read from the stream

    def open(self, progress: Progress) -> None:
        """Starts the epoch that `progress` is in."""
        np.random.seed([self._plan.seed, progress.epoch, 1])
        batches = self._source
        if callable(batches):
            batches = batches(progress.epoch)
            check_batches(f"batches({progress.epoch})", batches)
        self._batches = batches
        self._order = None
        self._stream = None
        if is_list(batches):
            self.length = len(batches)
            if batches is self._source and not self._in_order:
                self._order = np.random.default_rng([self._plan.seed, progress.epoch]).permutation(self.length).tolist()
            return
        if self._in_order and self._group.size > 1:
            raise TypeError("ranks must shard a list for a model that carries a state, so batches cannot be a stream")
        self._stream = iter(batches)
        self._read = progress.batch if self.is_one_shot else 0
        try:
            self.length = len(batches)
        except TypeError:
            self.length = None

    def take(self, progress: Progress) -> Shard | None:
        """Returns the next step's shard, or None after the last epoch. Moves `progress` to a new epoch if needed."""
        while True:
            shard = self._from_list(progress) if self._stream is None else self._from_stream(progress, self._stream)
            if shard.total:
                return shard
            if progress.batch == 0:
                raise ValueError(
                    f"batches holds no batch for epoch {progress.epoch + 1}. An iterator is exhausted after one pass; "
                    "pass a function of the epoch that makes a new one"
                )
            if self._plan.max_epochs is not None and progress.epoch + 1 >= self._plan.max_epochs:
                return None
            if self.is_one_shot:
                raise ValueError(
                    f"batches is an iterator, exhausted after step {progress.step}, before the plan's limit. "
                    "Give max_epochs=1 to end with it, or pass a function of the epoch that makes a new one"
                )
            progress.epoch += 1
            progress.batch = 0
            self.open(progress)

    def _seed_for(self, epoch: int, position: int) -> None:
        np.random.seed([self._plan.seed, epoch, 2, position])

    def _from_list(self, progress: Progress) -> Shard:
        length = len(self._batches)
        count = max(min(self._plan.accumulate, length - progress.batch), 0)
        positions = (
            shard_indices(progress.batch, length, self._plan.accumulate, self._group, self._in_order) if count else ()
        )
        own = []
        for position in positions:
            if self._order is not None:
                self._seed_for(progress.epoch, position)
            own.append(as_batch(self._batches[position if self._order is None else self._order[position]]))
        return Shard(own, count)

    def _from_stream(self, progress: Progress, stream: Iterator[Any]) -> Shard:
        """Every rank reads every batch and keeps only its own. After resuming, it first skips ahead to `progress`."""
        own = []
        while self._read < progress.batch + self._plan.accumulate:
            self._seed_for(progress.epoch, self._read)
            batch = next(stream, _END)
            if batch is _END:
                break
            offset = self._read - progress.batch
            self._read += 1
            if offset >= 0 and offset % self._group.size == self._group.rank:
                is_last_of_step = offset == self._plan.accumulate - 1  # a stream may reuse its arrays for the next one
                own.append(as_batch(batch) if is_last_of_step else copied_batch(batch))
        count = max(self._read - progress.batch, 0)
        if len(set(self._group.all_gather(count))) > 1:
            raise ValueError("batches ended on some ranks before others; every rank needs the same batches")
        return Shard(own, count)
