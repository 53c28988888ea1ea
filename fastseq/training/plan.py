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
    """The limits, learning rate schedule and checkpoint settings of a call to `fit`.

    A step is one update of the weights. Give at least one of `max_steps`, `max_epochs` and `max_minutes`. Training
    ends at the first limit that it reaches. All arguments are keyword-only, and a plan is immutable.

    Parameters
    ----------
    max_steps : int, optional
        The number of steps to train for.
    max_epochs : int, optional
        The number of passes over the batches.
    max_minutes : float, optional
        The training time. A resumed run also counts the time that it has already used.
    schedule : {"constant", "inverse_sqrt", "cosine", "linear"} or callable, default "constant"
        How the optimizer's `lr` is scaled after the warm-up. "cosine" and "linear" decay to zero at the limit, so they
        need `max_steps`, `max_minutes`, or batches that have a length. A function takes the step, counted from 1, and
        returns the multiplier. The warm-up is applied on top of it.
    warmup_steps : int, default 0
        The number of steps over which the learning rate rises linearly to `lr`. If `max_minutes` is going to end the
        run, the warm-up ends within the first fifth of that time.
    accumulate : int, default 1
        The number of batches in a step (gradient accumulation). Each is weighted by its number of tokens.
    max_grad : float, optional
        Clip the gradients to this global norm, as `clip_grads` does.
    checkpoint_every : int, default 1000
        The number of steps between validations. Each validation also saves a checkpoint.
    patience : int, optional
        Stop early after this many validations without a new best loss. It needs the `valid` argument of `fit`.
    average : int, default 1
        Average the weights of this many final checkpoints. The average is a candidate for the final weights.
    log_every : int, default 50
        The number of steps between records of the training loss.
    seed : int, default 0
        Seeds shuffling and dropout. Calls of `fit` with the same seed repeat the same order and dropout masks, so give
        each stage of training its own seed.

    Examples
    --------
    >>> plan = fastseq.TrainingPlan(max_steps=2000, schedule="cosine", warmup_steps=100, max_grad=1.0)
    """

    max_steps: int | None = None
    max_epochs: int | None = None
    max_minutes: float | None = None
    schedule: Schedule | Callable[[int], float] = "constant"
    warmup_steps: int = 0
    accumulate: int = 1
    max_grad: float | None = None
    checkpoint_every: int = 1000
    patience: int | None = None
    average: int = 1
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
