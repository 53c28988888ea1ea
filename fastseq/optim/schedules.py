"""Learning rate schedules. Each returns the fraction of the peak learning rate at a step. Steps count from 1."""

import math

from fastseq import checks


def _warmup_factor(step: int, warmup_steps: int) -> float:
    return min(checks.whole_number("step", step, 1) / max(checks.whole_number("warmup_steps", warmup_steps, 0), 1), 1)


def constant_schedule(step: int, warmup_steps: int) -> float:
    """Warms up linearly to 1, and then stays constant."""
    return _warmup_factor(step, warmup_steps)


def inverse_sqrt_schedule(step: int, warmup_steps: int) -> float:
    """Return the learning rate multiplier for a linear warm-up followed by inverse square root decay.

    ::

        min(step / warmup_steps, sqrt(warmup_steps / step))

    Parameters
    ----------
    step : int
        The number of the update, counted from 1.
    warmup_steps : int
        The step at which the multiplier reaches 1. A value of 0 acts as 1.

    Returns
    -------
    float
        The fraction of the peak learning rate to use.

    Examples
    --------
    >>> [fastseq.inverse_sqrt_schedule(step, 100) for step in (50, 100, 400)]
    [0.5, 1.0, 0.5]
    """
    return min(_warmup_factor(step, warmup_steps), math.sqrt(max(warmup_steps, 1) / step))


def cosine_schedule(step: int, warmup_steps: int, total_steps: int) -> float:
    """Return the learning rate multiplier for a linear warm-up followed by cosine decay.

    ::

        progress = clip((step - warmup_steps) / (total_steps + 1 - warmup_steps), 0, 1)
        min(step / warmup_steps, 1) * (1 + cos(pi * progress)) / 2

    Parameters
    ----------
    step : int
        The number of the update, counted from 1.
    warmup_steps : int
        The step at which the multiplier reaches 1, or 0 for no warm-up.
    total_steps : int
        The last step. The multiplier reaches 0 one step later, so that the last update still has an effect.

    Returns
    -------
    float
        The fraction of the peak learning rate to use.

    See Also
    --------
    TrainingPlan : Chooses the schedule that `fit` applies.

    Examples
    --------
    >>> [round(fastseq.cosine_schedule(step, 10, 109), 3) for step in (5, 10, 60, 110)]
    [0.5, 1.0, 0.5, 0.0]
    """
    return _warmup_factor(step, warmup_steps) * cosine_decay(decay_progress(step, warmup_steps, total_steps))


def linear_schedule(step: int, warmup_steps: int, total_steps: int) -> float:
    """Return the learning rate multiplier for a linear warm-up followed by linear decay.

    ::

        progress = clip((step - warmup_steps) / (total_steps + 1 - warmup_steps), 0, 1)
        min(step / warmup_steps, 1) * (1 - progress)

    Parameters
    ----------
    step : int
        The number of the update, counted from 1.
    warmup_steps : int
        The step at which the multiplier reaches 1, or 0 for no warm-up.
    total_steps : int
        The last step. The multiplier reaches 0 one step later, so that the last update still has an effect.

    Returns
    -------
    float
        The fraction of the peak learning rate to use.
    """
    return _warmup_factor(step, warmup_steps) * linear_decay(decay_progress(step, warmup_steps, total_steps))


def decay_progress(step: int, warmup_steps: int, total_steps: int) -> float:
    """Returns 0 at the end of the warm-up, and 1 just after the last step."""
    decay_steps = checks.whole_number("total_steps", total_steps, 1) + 1 - warmup_steps
    return (step - warmup_steps) / max(decay_steps, 1)


def cosine_decay(progress: float) -> float:
    return (1 + math.cos(math.pi * min(max(progress, 0), 1))) / 2


def linear_decay(progress: float) -> float:
    return 1.0 - min(max(progress, 0), 1)
