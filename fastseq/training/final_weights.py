"""Choosing the weights that a run ends with. Frozen ones are the same in every choice, and are not touched."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.training.checkpoints import RunFolder, assign
from fastseq.training.progress import Progress
from fastseq.training.run_weights import RunWeights
from fastseq.training.team import Team
from fastseq.training.validation import Validation


class Choice(NamedTuple):
    name: str  # "last", "average", "best" or "earlier"
    loss: float | None


class FinalWeights:
    def __init__(self, weights: RunWeights, folder: RunFolder, validation: Validation, team: Team) -> None:
        self._weights = weights
        self._folder = folder
        self._validation = validation
        self._team = team

    def choose(self, at: Progress, average: int, last_loss: float | None) -> Choice:
        """Leaves in the model those that validate best, or else the average. It holds the last ones to begin with."""
        trained = self._weights.trained
        chosen = Choice("last", last_loss)
        kept = self._copy()
        candidates = self._candidates(at, average)
        while name := self._team.from_leader(lambda: next(candidates, None)):
            self._team.copy_leaders(trained)
            loss = self._validation.loss()
            if chosen.loss is None or loss is None or loss < chosen.loss:
                chosen = Choice(name, loss)
                kept = self._copy()
        assign(trained, kept)
        return chosen

    def _copy(self) -> list[Array]:
        return [to_cpu(param).copy() for param in self._weights.trained]

    def _candidates(self, at: Progress, average: int) -> Iterator[str]:
        """Puts each other choice into the model in turn."""
        earlier_steps = [step for step in at.recent_steps if step != at.step]
        if average > 1 and earlier_steps:
            self._average_with(earlier_steps[1 - average :])
            yield "average"
        if at.best_step is not None and at.best_step != at.step:
            assign(self._weights.changing, self._folder.weights_at(at.best_step))
            yield "best"
        if at.earlier_loss is not None and self._validation.has_loss and self._folder.published.exists():
            try:
                self._folder.assign_published()
            except ValueError:  # it is damaged, and about to be replaced
                return
            yield "earlier"

    def _average_with(self, steps: list[int]) -> None:
        params = self._weights.changing
        totals = [to_cpu(param).astype(np.float64) for param in params]
        for step in steps:
            for total, value in zip(totals, self._folder.weights_at(step), strict=True):
                total += value
        for total in totals:
            total /= len(steps) + 1
        assign(params, totals)
