"""The training batches, a step's worth at a time: from lists, from streams, or from a function of the epoch."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fastseq.data.batches import Batch
from fastseq.training.plan import TrainingPlan
from fastseq.training.progress import Progress
from fastseq.training.steps import as_batch, copied_batch
from fastseq.training.team import Team

_END = object()


class Share(NamedTuple):
    own: list[Batch]  # this rank's batches of a step
    total: int  # how many all ranks have


def is_list(batches: Any) -> bool:
    return hasattr(batches, "__getitem__") and hasattr(batches, "__len__")


def check_batches(name: str, batches: Any) -> None:
    if is_list(batches):
        if len(batches) == 0:
            raise ValueError(f"{name} holds no batch")
    elif not isinstance(batches, Iterable):
        raise TypeError(f"{name} must be a list or another iterable of batches, not {type(batches).__name__}")


def own_places(first: int, length: int, per_step: int, team: Team, in_stretches: bool) -> range:
    """Ranks take turns. Where a state is carried along, each has a stretch of the epoch to itself instead."""
    if not in_stretches:
        return range(first + team.rank, min(first + per_step, length), team.size)
    stretch_length = -(-length // team.size)
    stretch = range(length)[team.rank * stretch_length :][:stretch_length]
    return stretch[first // team.size :][: per_step // team.size]


class Feed:
    """`plan.accumulate` counts all ranks' batches. `in_order` is for a model that carries a state.

    NumPy's global stream is seeded before the caller's code runs, so that it gives the same batches on every rank,
    and again after resuming. A stream is never read ahead of the step that needs it.
    """

    def __init__(self, batches: Any, plan: TrainingPlan, team: Team, in_order: bool) -> None:
        self._source = batches
        self._plan = plan
        self._team = team
        self._in_order = in_order
        self.is_one_shot = isinstance(batches, Iterator) and not callable(batches) and not is_list(batches)
        if not callable(batches):
            check_batches("batches", batches)
        if self.is_one_shot and (plan.max_epochs or 1) > 1:
            raise ValueError(
                f"max_epochs is {plan.max_epochs}, but batches is an iterator, which is spent after one; "
                "pass a function of the epoch that makes it"
            )
        self.length: int | None = None  # of the open epoch, if it is known
        self._batches: Any = None  # of that epoch
        self._order: list[int] | None = None  # in which a list is taken
        self._stream: Iterator[Any] | None = None
        self._read = 0  # how many batches the stream has given

    def open(self, at: Progress) -> None:
        """Begins the epoch that `at` is in."""
        np.random.seed([self._plan.seed, at.epoch, 1])
        batches = self._source
        if callable(batches):
            batches = batches(at.epoch)
            check_batches(f"batches({at.epoch})", batches)
        self._batches = batches
        self._order = None
        self._stream = None
        if is_list(batches):
            self.length = len(batches)
            if batches is self._source and not self._in_order:
                self._order = np.random.default_rng([self._plan.seed, at.epoch]).permutation(self.length).tolist()
            return
        if self._in_order and self._team.size > 1:
            raise TypeError("ranks share out a list for a model that carries a state, so batches cannot be a stream")
        self._stream = iter(batches)
        self._read = at.batch if self.is_one_shot else 0
        try:
            self.length = len(batches)
        except TypeError:
            self.length = None

    def take(self, at: Progress) -> Share | None:
        """The next step's batches, or None after the last epoch. It moves `at` on to a new epoch if need be."""
        while True:
            share = self._from_list(at) if self._stream is None else self._from_stream(at, self._stream)
            if share.total:
                return share
            if at.batch == 0:
                raise ValueError(
                    f"batches holds no batch for epoch {at.epoch + 1}. An iterator is spent once it has been read; "
                    "pass a function of the epoch that makes a new one"
                )
            if self._plan.max_epochs is not None and at.epoch + 1 >= self._plan.max_epochs:
                return None
            if self.is_one_shot:
                raise ValueError(
                    f"batches is an iterator, and is spent after step {at.step}, short of the plan's limit. "
                    "Give max_epochs=1 to end with it, or pass a function of the epoch that makes a new one"
                )
            at.epoch += 1
            at.batch = 0
            self.open(at)

    def _seed_for(self, epoch: int, position: int) -> None:
        np.random.seed([self._plan.seed, epoch, 2, position])

    def _from_list(self, at: Progress) -> Share:
        length = len(self._batches)
        count = max(min(self._plan.accumulate, length - at.batch), 0)
        places = own_places(at.batch, length, self._plan.accumulate, self._team, self._in_order) if count else ()
        own = []
        for place in places:
            if self._order is not None:
                self._seed_for(at.epoch, place)
            batch = as_batch(self._batches[place if self._order is None else self._order[place]])
            own.append(batch)
        return Share(own, count)

    def _from_stream(self, at: Progress, stream: Iterator[Any]) -> Share:
        """Every rank reads every batch, and keeps those of its turn. After resuming, it first reads up to `at`."""
        own = []
        while self._read < at.batch + self._plan.accumulate:
            self._seed_for(at.epoch, self._read)
            batch = next(stream, _END)
            if batch is _END:
                break
            turn = self._read - at.batch
            self._read += 1
            if turn >= 0 and turn % self._team.size == self._team.rank:
                is_last_of_step = turn == self._plan.accumulate - 1  # for the next one, a stream may refill its arrays
                own.append(as_batch(batch) if is_last_of_step else copied_batch(batch))
        count = max(self._read - at.batch, 0)
        if len(set(self._team.gather(count))) > 1:
            raise ValueError("batches ended on some ranks before others; every rank needs the same batches")
        return Share(own, count)
