import math
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from fastseq.backends.devices import to_cpu
from fastseq.files import StrPath
from fastseq.models.state import is_stateful, own_state
from fastseq.optim.gradients import clip_grads, untied
from fastseq.optim.optimizers import Optimizer
from fastseq.text.batches import TokenBatches
from fastseq.text.running_text import TextBatches
from fastseq.training.checkpoints import LOG, WEIGHTS, RunFolder, assign
from fastseq.training.plan import TrainingPlan
from fastseq.training.report import Record, Report, read_log
from fastseq.training.steps import as_batch, finite, loss_and_gradients, mean_loss

Reason = Literal["steps", "minutes", "patience"]


class TrainingResult(NamedTuple):
    steps: int
    stopped_by: Reason  # epochs count as steps
    weights: str  # which the model ends with: "last", "best", "average" or "earlier"
    valid_loss: float | None  # theirs
    log: list[Record]


@contextmanager
def _deferring_interrupts() -> Iterator[list[int]]:
    """The first Ctrl-C only adds to the list, so that an update is never left half done. The second is raised."""
    seen: list[int] = []
    if (
        threading.current_thread() is not threading.main_thread()
        or signal.getsignal(signal.SIGINT) is not signal.default_int_handler
    ):
        yield seen
        return

    def note(number: int, _: object) -> None:
        seen.append(number)
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, note)
    try:
        yield seen
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _filled(name: str, batches: Any) -> Any:
    if not hasattr(batches, "__getitem__") or not hasattr(batches, "__len__"):
        raise TypeError(f"{name} must be a list of batches, not {type(batches).__name__}")
    if len(batches) == 0:
        raise ValueError(f"{name} holds no batch")
    return batches


def _by_epoch(batches: Any, seed: int, in_order: bool) -> Callable[[int], Any]:
    def asked(epoch: int) -> Any:
        np.random.seed([seed, epoch, 1])  # it may shuffle, and has to do so alike after resuming
        return _filled(f"batches({epoch})", batches(epoch))

    if callable(batches):
        return asked
    count = len(_filled("batches", batches))
    if in_order:
        return lambda _: batches
    return lambda epoch: [batches[i] for i in np.random.default_rng([seed, epoch]).permutation(count).tolist()]


class Run:
    def __init__(
        self,
        model: Any,
        optimizer: Any,
        batches: Any,
        plan: TrainingPlan,
        valid: Any,
        out: Path,
        resume: bool,
        shown: bool,
    ) -> None:
        self.model, self.optimizer, self.plan, self.valid, self.peak_rate = model, optimizer, plan, valid, optimizer.lr
        self.batches_of = _by_epoch(batches, plan.seed, is_stateful(model))
        self.trained = untied(model.params)
        self.folder = RunFolder(out, model, self.trained, optimizer)
        self.at = self.folder.open(resume)
        self.batches, self.origin = self.batches_of(self.at.epoch), time.perf_counter() - self.at.seconds
        self.total_steps = plan._total_steps(self.at, len(self.batches))
        if self.at.step and (out / LOG).exists() and (log := read_log(out / LOG)) and "final_loss" in log[-1]:
            self.at.earlier_loss = log[-1]["final_loss"]
            self.folder.save(self.at, again=True)  # before that record is cut off the log
        self.report = Report(out / LOG, self.at, self.total_steps, shown)
        if self.at.step:
            self.report.say(f"resuming after step {self.at.step}")

    def limit_met(self) -> Reason | None:
        if self.plan.patience is not None and self.at.stale >= self.plan.patience:
            return "patience"
        if self.total_steps is not None and self.at.step >= self.total_steps:
            return "steps"
        return "minutes" if self.plan._time_spent(self.at.seconds) >= 1 else None

    def step(self) -> None:
        at, plan = self.at, self.plan
        if at.batch >= len(self.batches):
            at.epoch, at.batch, self.batches = at.epoch + 1, 0, self.batches_of(at.epoch + 1)
            self.total_steps = self.report.total_steps = plan._total_steps(at, len(self.batches))
        if at.batch == 0 and is_stateful(self.model):
            self.model.reset_state()
        np.random.seed([plan.seed, at.step])  # so that dropout needs no saved state
        batches = [
            as_batch(self.batches[i]) for i in range(at.batch, min(at.batch + plan.accumulate, len(self.batches)))
        ]
        loss, grads = loss_and_gradients(self.model, batches)
        clip_grads(grads, plan.max_grad or math.inf)  # which also finds NaN
        self.optimizer.lr = self.peak_rate * plan._share_of_rate(at.step + 1, self.total_steps, at.seconds)
        self.optimizer.update(self.trained, grads)

        at.step, at.batch, at.seconds = at.step + 1, at.batch + len(batches), time.perf_counter() - self.origin
        logged = at.step % plan.log_every == 0 or self.limit_met() is not None
        self.report.step(
            loss, sum(batch.tokens for batch in batches), self.optimizer.lr, 60 * (plan.max_minutes or math.inf), logged
        )

    def validate(self) -> float:
        with own_state(self.model):
            loss = self.valid() if callable(self.valid) else mean_loss(self.model, self.valid)
        return finite("validation loss", loss)

    def checkpoint(self) -> None:
        at = self.at
        if self.valid is not None:
            try:
                loss, at.stale = self.validate(), at.stale + 1
            except Exception as error:
                if not isinstance(error, FloatingPointError):  # the fault is in `valid`, so the steps are worth keeping
                    self.folder.save(at)
                raise
            if at.best_loss is None or loss < at.best_loss:
                at.best_step, at.best_loss, at.stale = at.step, loss, 0
            self.report.record(valid_loss=loss)
            self.report.say(f"step {at.step}, validation loss {loss:.4f}{'' if at.stale else ', the best so far'}")
        at.recent_steps = [*at.recent_steps, at.step][-self.plan.average :]
        self.folder.save(at)

    def candidates(self) -> Iterator[str]:
        """Puts each choice of final weights into the model in turn."""
        params, at = self.model.params, self.at
        yield "last"
        if self.plan.average > 1 and (
            earlier := [step for step in at.recent_steps if step != at.step][1 - self.plan.average :]
        ):
            totals = [to_cpu(param).astype(np.float64) for param in params]
            for step in earlier:
                for total, value in zip(totals, self.folder.weights_at(step), strict=True):
                    total += value
            assign(params, [total / (len(earlier) + 1) for total in totals])
            yield "average"
        if at.best_step not in (None, at.step):
            assign(params, self.folder.weights_at(at.best_step))
            yield "best"
        if at.earlier_loss is not None and self.valid is not None and (self.folder.path / WEIGHTS).exists():
            assign(params, self.folder.published())
            yield "earlier"

    def finish(self, reason: Reason) -> TrainingResult:
        """Leaves no trace in the checkpoint, so a run with a higher limit goes on as if it had never stopped."""
        chosen, least, kept = "last", None, []
        for name in self.candidates():
            loss = None if self.valid is None else self.validate()
            if name == "last" and loss is not None and self.at.step not in self.at.recent_steps:
                self.report.record(valid_loss=loss)
            if least is None or loss is None or loss < least:
                chosen, least, kept = name, loss, [to_cpu(param).copy() for param in self.model.params]
        assign(self.model.params, kept)
        if is_stateful(self.model):
            self.model.reset_state()
        self.folder.publish()
        self.report.record(stopped_by=reason, weights=chosen, final_loss=least)
        quality = "" if least is None else f", with validation loss {least:.4f}"
        self.report.say(f"stopped by {reason} after step {self.at.step}; kept the {chosen} weights{quality}")
        return TrainingResult(self.at.step, reason, chosen, least, read_log(self.folder.path / LOG))

    def train(self) -> TrainingResult:
        saved = self.at.step
        with _deferring_interrupts() as interrupts:
            while not (reason := self.limit_met()) and not interrupts:
                self.step()
                if self.at.step % self.plan.checkpoint_every == 0:
                    self.checkpoint()
                    saved = self.at.step
            if saved != self.at.step:
                self.folder.save(self.at)
        if interrupts or reason is None:
            self.report.say(f"interrupted after step {self.at.step}")
            raise KeyboardInterrupt
        return self.finish(reason)


def fit(
    model: Any,
    optimizer: Optimizer,
    batches: Any,
    plan: TrainingPlan,
    *,
    valid: Any = None,
    out: StrPath | None = None,
    resume: bool = False,
    progress: bool = True,
) -> TrainingResult:
    """Trains any model that has `forward`, `backward`, `params` and `grads`, and leaves the chosen weights in it.

    `batches` is a list, which is shuffled for each epoch, or a function from an epoch's number to its list. A batch is
    a `Batch`, or a tuple of the arguments of `forward`. `valid` is such a list, or a function that returns a number to
    minimise. `out` is a folder for the log, the checkpoints and the weights; `resume` goes on with the run in it.

    A model with `get_state`, `set_state` and `reset_state` gets a list in order, and starts each epoch without a state.
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be an instance of one of fastseq's optimizers, not {optimizer!r}")
    if not isinstance(plan, TrainingPlan):
        raise TypeError(f"plan must be a TrainingPlan, not {type(plan).__name__}")
    if isinstance(valid, TokenBatches):
        valid = valid(0)
    elif isinstance(valid, TextBatches):
        valid = valid.once()
    if valid is not None and not callable(valid):
        _filled("valid", valid)
    if valid is None and plan.patience is not None:
        raise ValueError("patience needs valid, to tell when training has stopped helping")
    if resume and out is None:
        raise ValueError("resume needs out, the folder of the run")

    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()) if out is None else out)
        cleanup.callback(np.random.set_state, np.random.get_state())
        cleanup.callback(setattr, optimizer, "lr", optimizer.lr)
        run = Run(model, optimizer, batches, plan, valid, folder, resume, progress)
        cleanup.callback(run.report.close)
        try:
            return run.train()
        except FloatingPointError as error:
            advice = "Any checkpoint is untouched; a lower lr or a longer warm-up may help, in a new folder"
            raise FloatingPointError(
                f"training stopped after step {run.at.step}: {str(error).rstrip('?')}. {advice}"
            ) from None
