"""`TrainingPlan`: a run's limits and its schedule."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, get_args

from fastseq import checks
from fastseq.optim import schedules
from fastseq.training.progress import Progress
from fastseq.training.signatures import check_function

Schedule = Literal["constant", "inverse_sqrt", "cosine", "linear"]
SHORTEST_RUN = 5  # a default or time-limited warm-up takes at most 1/5 of the run
# The schedule follows the clock only once time is this fraction of max_minutes ahead of the steps. Until then, a run is
# reproducible.
CLOCK_MARGIN = 0.05


@dataclass(frozen=True, kw_only=True)
class TrainingPlan:
    """How `fit` trains. A step is one update, and training ends at the first limit that it meets."""

    max_steps: int | None = None
    max_epochs: int | None = None
    max_minutes: float | None = None  # summed over resumes
    schedule: Schedule | Callable[[int], float] = "constant"  # scales the learning rate
    warmup_steps: int = 0
    accumulate: int = 1  # batches per step (gradient accumulation)
    max_grad: float | None = None  # the global norm that gradients are clipped to
    checkpoint_every: int = 1000  # steps between validations; each one also saves a checkpoint
    patience: int | None = None  # validations without a new best before stopping
    average: int = 1  # the mean of this many last checkpoints is a candidate for the final weights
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
        if callable(self.schedule):
            check_function("schedule", self.schedule, "step")
        else:
            checks.choice("schedule", self.schedule, get_args(Schedule))
        if self.max_steps is None and self.max_epochs is None and self.max_minutes is None:
            raise ValueError("training needs a limit: max_steps, max_epochs or max_minutes")

    def _total_steps(self, progress: Progress, batches_in_epoch: int | None) -> int | None:
        """Estimates the total steps, assuming that later epochs are as long as this one. Returns None if unknown."""
        limits = [] if self.max_steps is None else [self.max_steps]
        if self.max_epochs is not None and batches_in_epoch is not None:
            steps_left = -(-(batches_in_epoch - progress.batch) // self.accumulate)
            steps_in_epoch = -(-batches_in_epoch // self.accumulate)
            limits.append(progress.step + steps_left + (self.max_epochs - 1 - progress.epoch) * steps_in_epoch)
        if not limits and self.max_minutes is None and self.schedule in ("cosine", "linear"):
            raise ValueError(
                f"the {self.schedule} schedule needs to know the last step, but batches has no len; give max_steps"
            )
        return min(limits, default=None)

    def _time_spent(self, seconds: float) -> float:
        return 0.0 if self.max_minutes is None else seconds / (60 * self.max_minutes)

    def _lr_factor(self, step: int, total_steps: int | None, seconds: float) -> float:
        """Returns the learning rate multiplier. Cosine and linear decay reach zero at whichever limit comes first.

        If that is the time limit, the warm-up ends within the first fifth of the time.
        """
        spent = self._time_spent(seconds)
        step_by_clock = int((total_steps or 0) * (spent - CLOCK_MARGIN) / (1 - CLOCK_MARGIN))
        is_timed = total_steps is None or step_by_clock > step
        warmup = schedules.constant_schedule(step, self.warmup_steps)
        if is_timed:
            warmup = max(warmup, min((spent - CLOCK_MARGIN) / (1 / SHORTEST_RUN - CLOCK_MARGIN), 1))
        if callable(self.schedule):
            return warmup * checks.number(f"schedule({step})", self.schedule(step), 0)
        if self.schedule == "constant":
            return warmup
        if self.schedule == "inverse_sqrt":
            return warmup if step < self.warmup_steps else schedules.inverse_sqrt_schedule(step, self.warmup_steps)
        decay = schedules.cosine_decay if self.schedule == "cosine" else schedules.linear_decay
        if total_steps is None:
            return warmup * decay(spent)
        warmup_steps = min(self.warmup_steps, total_steps // SHORTEST_RUN) if is_timed else self.warmup_steps
        return warmup * decay(schedules.decay_progress(max(step, step_by_clock), warmup_steps, total_steps))
