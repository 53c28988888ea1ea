from dataclasses import dataclass
from typing import Literal, get_args

from fastseq import checks
from fastseq.optim.schedules import constant_schedule, cosine_schedule, half_cosine, inverse_sqrt_schedule
from fastseq.training.checkpoints import Progress

Schedule = Literal["constant", "inverse_sqrt", "cosine"]
CLOCK_MARGIN = 0.05  # of max_minutes. A run that keeps within it of its steps never sees the clock, and so repeats.


@dataclass(frozen=True, kw_only=True)
class TrainingPlan:
    """How `fit` trains. A step is one update, and training ends at the first limit that it meets."""

    max_steps: int | None = None
    max_epochs: int | None = None
    max_minutes: float | None = None  # summed over resumes
    schedule: Schedule = "constant"  # scales the optimizer's lr
    warmup_steps: int = 0
    accumulate: int = 1  # batches in a step
    max_grad: float | None = None  # the joint norm that gradients are clipped to
    checkpoint_every: int = 1000  # steps between validations, each of which saves
    patience: int | None = None  # validations without a new best before stopping
    average: int = 1  # the last checkpoints whose mean is a candidate for the final weights
    log_every: int = 50
    seed: int = 0

    def __post_init__(self) -> None:
        for name in "accumulate", "checkpoint_every", "average", "log_every":
            checks.whole_number(name, getattr(self, name), 1)
        for name in "max_steps", "max_epochs", "patience":
            if getattr(self, name) is not None:
                checks.whole_number(name, getattr(self, name), 1)
        for name in "max_minutes", "max_grad":
            if getattr(self, name) is not None:
                checks.positive(name, getattr(self, name))
        checks.whole_number("warmup_steps", self.warmup_steps, 0)
        checks.whole_number("seed", self.seed, 0, 2**32 - 1)
        checks.choice("schedule", self.schedule, get_args(Schedule))
        if self.max_steps is None and self.max_epochs is None and self.max_minutes is None:
            raise ValueError("training needs a limit: max_steps, max_epochs or max_minutes")

    def _total_steps(self, at: Progress, batches_in_epoch: int) -> int | None:
        """As if the epochs to come were as long as this one."""
        steps_left, steps_in_epoch = (-(-n // self.accumulate) for n in (batches_in_epoch - at.batch, batches_in_epoch))
        by_epochs = self.max_epochs and at.step + steps_left + (self.max_epochs - 1 - at.epoch) * steps_in_epoch
        return min((limit for limit in (self.max_steps, by_epochs) if limit is not None), default=None)

    def _time_spent(self, seconds: float) -> float:
        return 0.0 if self.max_minutes is None else seconds / (60 * self.max_minutes)

    def _share_of_rate(self, step: int, total_steps: int | None, seconds: float) -> float:
        """The cosine reaches zero at whichever limit is coming first."""
        if self.schedule == "inverse_sqrt":
            return inverse_sqrt_schedule(step, self.warmup_steps)
        warmed = constant_schedule(step, self.warmup_steps)
        if self.schedule == "constant":
            return warmed
        if total_steps is None:
            return warmed * half_cosine(self._time_spent(seconds))
        by_clock = int(total_steps * (self._time_spent(seconds) - CLOCK_MARGIN) / (1 - CLOCK_MARGIN))
        return min(warmed, cosine_schedule(max(step, by_clock), self.warmup_steps, total_steps))
