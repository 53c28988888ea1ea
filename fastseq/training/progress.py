"""The progress of a training run."""

from dataclasses import dataclass, field

from fastseq.backends.cpu.precision import Precision


@dataclass
class Progress:
    """Checkpoints store these fields. Older ones lack the newer fields, so each default gives the old behaviour."""

    step: int = 0
    epoch: int = 0
    batch: int = 0  # the index of the next batch in the epoch
    seconds: float = 0.0
    best_step: int | None = None
    best_loss: float | None = None
    stale: int = 0  # validations since the best one
    recent_steps: list[int] = field(default_factory=list)  # the steps whose weights are kept for averaging
    log_bytes: int = 0
    earlier_loss: float | None = None  # the loss of the earlier final weights, if a finished run was resumed
    given_lr: float | None = None  # the optimizer's learning rate when it was passed to fit
    current_lr: float | None = None  # the learning rate after any change by a callback or by the optimizer itself
    precision: Precision | None = None  # the matmul precision
