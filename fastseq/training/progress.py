"""Where a run stands."""

from dataclasses import dataclass, field

from fastseq.backends.cpu.precision import Precision


@dataclass
class Progress:
    """A checkpoint holds these fields. An older one lacks the newer fields, so a default is the old behaviour."""

    step: int = 0
    epoch: int = 0
    batch: int = 0  # the next one of the epoch
    seconds: float = 0.0
    best_step: int | None = None
    best_loss: float | None = None
    stale: int = 0  # validations since the best
    recent_steps: list[int] = field(default_factory=list)  # whose weights are kept for averaging
    log_bytes: int = 0
    earlier_loss: float | None = None  # of the weights that the run ended with, if it was then taken further
    given_lr: float | None = None  # the optimizer's, when it was handed to fit
    current_lr: float | None = None  # what a callback, or the optimizer itself, has made of that
    precision: Precision | None = None  # of the products
