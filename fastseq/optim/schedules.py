"""Learning-rate schedules, as the share of the peak rate at a step. Steps count from 1."""

import math

from fastseq import checks


def _warmed(step: int, warmup_steps: int) -> float:
    return min(checks.whole_number("step", step, 1) / max(checks.whole_number("warmup_steps", warmup_steps, 0), 1), 1)


def constant_schedule(step: int, warmup_steps: int) -> float:
    """Rises in a line to 1, and stays."""
    return _warmed(step, warmup_steps)


def inverse_sqrt_schedule(step: int, warmup_steps: int) -> float:
    """Rises in a line to 1, and then falls as 1 / sqrt(step)."""
    return min(_warmed(step, warmup_steps), math.sqrt(max(warmup_steps, 1) / step))


def cosine_schedule(step: int, warmup_steps: int, total_steps: int) -> float:
    """Rises in a line to 1, and then falls along half a cosine, to reach 0 just after `total_steps`."""
    return _warmed(step, warmup_steps) * half_cosine(share_fallen(step, warmup_steps, total_steps))


def linear_schedule(step: int, warmup_steps: int, total_steps: int) -> float:
    """Rises in a line to 1, and then falls in a line, to reach 0 just after `total_steps`."""
    return _warmed(step, warmup_steps) * falling_line(share_fallen(step, warmup_steps, total_steps))


def share_fallen(step: int, warmup_steps: int, total_steps: int) -> float:
    """0 at the end of the warm-up, and 1 just after the last step."""
    falling_steps = checks.whole_number("total_steps", total_steps, 1) + 1 - warmup_steps
    return (step - warmup_steps) / max(falling_steps, 1)


def half_cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * min(max(progress, 0), 1))) / 2


def falling_line(progress: float) -> float:
    return 1.0 - min(max(progress, 0), 1)
