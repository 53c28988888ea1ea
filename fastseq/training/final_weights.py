"""Chooses the final weights of a run. A frozen weight is touched only if the run has changed it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.training.checkpoints import RunFolder, assign
from fastseq.training.process_group import ProcessGroup
from fastseq.training.progress import Progress
from fastseq.training.run_weights import RunWeights
from fastseq.training.validation import Validation


class Choice(NamedTuple):
    name: str  # "last", "average", "best" or "earlier"
    loss: float | None


class FinalWeights:
    def __init__(self, weights: RunWeights, folder: RunFolder, validation: Validation, group: ProcessGroup) -> None:
        self._weights = weights
        self._folder = folder
        self._validation = validation
        self._group = group

    def choose(self, progress: Progress, average: int, last_loss: float | None) -> Choice:
        """Loads the candidate with the lowest validation loss, or the average if there is no validation loss.

        The model must hold the last step's weights when this is called.
        """
        changing = list(self._weights.changing().values())
        chosen = Choice("last", last_loss)
        kept = self._copy()
        candidates = self._candidates(progress, average)
        while name := self._group.run_on_rank_zero(lambda: next(candidates, None)):
            self._group.broadcast(changing)
            loss = self._validation.loss()
            if chosen.loss is None or loss is None or loss < chosen.loss:
                chosen = Choice(name, loss)
                kept = self._copy()
        assign(changing, kept)
        return chosen

    def _copy(self) -> list[Array]:
        return [to_cpu(param).copy() for param in self._weights.changing().values()]

    def _candidates(self, progress: Progress, average: int) -> Iterator[str]:
        """Loads each candidate other than "last" into the model in turn, and yields its name."""
        earlier_steps = [step for step in progress.recent_steps if step != progress.step]
        if average > 1 and earlier_steps:
            self._average_with(earlier_steps[1 - average :])
            yield "average"
        if progress.best_step is not None and progress.best_step != progress.step:
            self._folder.assign_from(progress.best_step)
            yield "best"
        if progress.earlier_loss is not None and self._validation.has_loss and self._folder.published.exists():
            try:
                self._folder.assign_from(None)
            except ValueError:  # the file is damaged, and is about to be replaced
                return
            yield "earlier"

    def _average_with(self, steps: list[int]) -> None:
        """The buffers keep their last values."""
        params = self._weights.changing(with_buffers=False)
        totals = {name: to_cpu(param).astype(np.float64) for name, param in params.items()}
        for step in steps:
            saved = self._folder.weights_at(step)
            for name, total in totals.items():
                total += saved[name]
        for total in totals.values():
            total /= len(steps) + 1
        assign(list(params.values()), list(totals.values()))
