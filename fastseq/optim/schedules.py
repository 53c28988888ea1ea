"""Learning rate schedules. Each returns the fraction of the peak learning rate at a step. Steps count from 1."""

import math

from fastseq import checks


def _warmup_factor(step: int, warmup_steps: int) -> float:
    return min(checks.whole_number("step", step, 1) / max(checks.whole_number("warmup_steps", warmup_steps, 0), 1), 1)


def constant_schedule(step: int, warmup_steps: int) -> float:
    """Warms up linearly to 1, and then stays constant."""
    return _warmup_factor(step, warmup_steps)


def inverse_sqrt_schedule(step: int, warmup_steps: int) -> float:
    """Warms up linearly to 1, and then decays as 1 / sqrt(step)."""
    return min(_warmup_factor(step, warmup_steps), math.sqrt(max(warmup_steps, 1) / step))


def cosine_schedule(step: int, warmup_steps: int, total_steps: int) -> float:
    """Warms up linearly to 1, and then decays along half a cosine, to reach 0 just after `total_steps`."""
    return _warmup_factor(step, warmup_steps) * cosine_decay(decay_progress(step, warmup_steps, total_steps))


def linear_schedule(step: int, warmup_steps: int, total_steps: int) -> float:
    """Warms up linearly to 1, and then decays linearly, to reach 0 just after `total_steps`."""
    return _warmup_factor(step, warmup_steps) * linear_decay(decay_progress(step, warmup_steps, total_steps))


def decay_progress(step: int, warmup_steps: int, total_steps: int) -> float:
    """Returns 0 at the end of the warm-up, and 1 just after the last step."""
    decay_steps = checks.whole_number("total_steps", total_steps, 1) + 1 - warmup_steps
    return (step - warmup_steps) / max(decay_steps, 1)


def cosine_decay(progress: float) -> float:
    return (1 + math.cos(math.pi * min(max(progress, 0), 1))) / 2


def linear_decay(progress: float) -> float:
    return 1.0 - min(max(progress, 0), 1)
