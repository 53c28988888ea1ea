import math
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from fastseq.backends.devices import on_device_of, to_cpu
from fastseq.data.batches import Batch, TokenBatches
from fastseq.data.running_text import TextBatches
from fastseq.files import StrPath, claimed
from fastseq.models.bases.state import is_stateful, map_state, own_state
from fastseq.optim.gradients import clip_and_read
from fastseq.optim.optimizers import Optimizer
from fastseq.optim.ties import untied
from fastseq.training.checkpoints import LOG, WEIGHTS, Progress, RunFolder, assign, check_folder
from fastseq.training.plan import TrainingPlan
from fastseq.training.report import Record, Report, read_log
from fastseq.training.steps import Gradients, as_batch, finite, summed_loss
from fastseq.training.team import Interrupted, Team, working_together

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
        shown: bool,
        team: Team,
    ) -> None:
        self.model, self.optimizer, self.valid, self.team, self.peak_rate = model, optimizer, valid, team, optimizer.lr
        self.plan = replace(plan, accumulate=plan.accumulate * team.size)  # all ranks' batches
        self.batches_of = _by_epoch(batches, plan.seed, is_stateful(model))
        self.trained = untied(model.params)
        self.gradients, self.folder = (
            Gradients(model, self.trained, team),
            RunFolder(out, model, self.trained, optimizer),
        )
        self.at = team.from_leader(self.open_folder)
        self.follow_leader()
        self.batches, self.origin = self.batches_of(self.at.epoch), time.perf_counter() - self.at.seconds
        self.total_steps = self.plan._total_steps(self.at, len(self.batches))
        self.report = Report(out / LOG if team.leads else None, self.at, self.total_steps, shown and team.leads)
        if self.at.step:
            self.report.say(f"resuming after step {self.at.step}")
            if reason := self.limit_met():
                self.report.say(f"the run has already met its limit of {reason}; raise that to train further")

    def open_folder(self) -> Progress:
        at, path = self.folder.open(), self.folder.path / LOG
        if at.step and path.exists() and (log := read_log(path)) and "final_loss" in log[-1]:
            at.earlier_loss = log[-1]["final_loss"]
            self.folder.save(at, again=True)  # before that record is cut off the log
        return at

    def follow_leader(self) -> None:
        """Takes its weights and its optimizer, and this rank's state from the checkpoint."""
        team, optimizer = self.team, vars(self.optimizer)
        team.copy_leaders(list(self.folder.arrays().values()))
        updates, states = team.from_leader(lambda: (optimizer.get("iter"), self.folder.states))
        if updates is not None:
            optimizer["iter"] = updates
        if is_stateful(self.model) and len(states) == team.size and states[team.rank] is not None:
            self.model.set_state(map_state(partial(on_device_of, self.trained[0]), states[team.rank]))

    def save(self) -> None:
        if is_stateful(self.model):
            self.folder.states = self.team.gather(map_state(to_cpu, self.model.get_state()))
        self.team.from_leader(partial(self.folder.save, self.at))

    def own_batches(self) -> list[Batch]:
        """Ranks take turns. Where a state is carried along, each has a stretch of the epoch to itself instead."""
        first, count, rank, size = self.at.batch, len(self.batches), self.team.rank, self.team.size
        places = range(first + rank, min(first + self.plan.accumulate, count), size)
        if is_stateful(self.model):
            stretch = -(-count // size)
            places = range(count)[rank * stretch :][:stretch][first // size :][: self.plan.accumulate // size]
        return [as_batch(self.batches[i]) for i in places]

    def limit_met(self) -> Reason | None:
        if self.plan.patience is not None and self.at.stale >= self.plan.patience:
            return "patience"
        if self.total_steps is not None and self.at.step >= self.total_steps:
            return "steps"
        return "minutes" if self.plan._time_spent(self.at.seconds) >= 1 else None

    def step(self, interrupts: list[int]) -> bool:
        """-> whether any rank has been interrupted"""
        at, plan = self.at, self.plan
        if at.batch >= len(self.batches):
            at.epoch, at.batch, self.batches = at.epoch + 1, 0, self.batches_of(at.epoch + 1)
            self.total_steps = self.report.total_steps = plan._total_steps(at, len(self.batches))
        if at.batch == 0 and is_stateful(self.model):
            self.model.reset_state()
        rank, batches = self.team.rank, self.own_batches()
        np.random.seed([plan.seed, at.step, *([0, rank] if rank else [])])  # so that dropout needs no saved state
        tokens = sum(self.team.gather(sum(batch.tokens for batch in batches)))
        share, grads = self.gradients.compute(batches, tokens)
        share = finite("training loss", clip_and_read(grads, plan.max_grad or math.inf, share))  # which also finds NaN
        self.optimizer.lr = self.peak_rate * plan._share_of_rate(at.step + 1, self.total_steps, at.seconds)
        self.optimizer.update(self.trained, grads)

        news = share, time.perf_counter() - self.origin, bool(interrupts)
        shares, clocks, interrupted = zip(*self.team.gather(news), strict=True)
        at.step, at.batch, at.seconds = at.step + 1, min(at.batch + plan.accumulate, len(self.batches)), clocks[0]
        logged = at.step % plan.log_every == 0 or self.limit_met() is not None
        self.report.step(sum(shares), tokens, self.optimizer.lr, 60 * (plan.max_minutes or math.inf), logged)
        return any(interrupted)

    def validate(self) -> float:
        """Batches are shared out, unless a state runs through them. Of a function's results, the leader's counts."""
        team, valid = self.team, self.valid
        with own_state(self.model):
            if callable(valid):
                return team.gather(finite("validation loss", valid()))[0]
            places = range(len(valid)) if is_stateful(self.model) else range(team.rank, len(valid), team.size)
            totals, tokens = zip(*team.gather(summed_loss(self.model, (valid[i] for i in places))), strict=True)
        return finite("validation loss", sum(totals) / sum(tokens))

    def checkpoint(self) -> None:
        at = self.at
        if self.valid is not None:
            try:
                loss, at.stale = self.validate(), at.stale + 1
            except Exception as error:
                # The fault is in `valid`, so the steps are worth keeping. Other ranks may not be there to save them.
                if not isinstance(error, FloatingPointError) and self.team.size == 1:
                    self.save()
                raise
            if at.best_loss is None or loss < at.best_loss:
                at.best_step, at.best_loss, at.stale = at.step, loss, 0
            self.report.record(valid_loss=loss)
            self.report.say(f"step {at.step}, validation loss {loss:.4f}{'' if at.stale else ', the best so far'}")
        at.recent_steps = [*at.recent_steps, at.step][-self.plan.average :]
        self.save()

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
        chosen, least, kept, candidates = "last", None, [], self.candidates()
        while name := self.team.from_leader(lambda: next(candidates, None)):
            self.team.copy_leaders(self.trained)
            loss = None if self.valid is None else self.validate()
            if name == "last" and loss is not None and self.at.step not in self.at.recent_steps:
                self.report.record(valid_loss=loss)
            if least is None or loss is None or loss < least:
                chosen, least, kept = name, loss, [to_cpu(param).copy() for param in self.model.params]
        assign(self.model.params, kept)
        if is_stateful(self.model):
            self.model.reset_state()
        self.team.from_leader(self.folder.publish)
        self.report.record(stopped_by=reason, weights=chosen, final_loss=least)
        quality = "" if least is None else f", with validation loss {least:.4f}"
        self.report.say(f"stopped by {reason} after step {self.at.step}; kept the {chosen} weights{quality}")
        log = self.team.from_leader(partial(read_log, self.folder.path / LOG))
        return TrainingResult(self.at.step, reason, chosen, least, log)

    def train(self) -> TrainingResult:
        saved, stopping = self.at.step, False
        with _deferring_interrupts() as interrupts:
            while not (reason := self.limit_met()) and not stopping:
                stopping = self.step(interrupts)
                if self.at.step % self.plan.checkpoint_every == 0:
                    self.checkpoint()
                    saved, stopping = self.at.step, any(self.team.gather(bool(interrupts)))
            if saved != self.at.step:
                self.save()
        if any(self.team.gather(bool(interrupts))) or reason is None:
            self.report.say(f"interrupted after step {self.at.step}")
            raise Interrupted
        return self.finish(reason)


def _checked_valid(valid: Any, plan: TrainingPlan) -> Any:
    if isinstance(valid, TokenBatches):
        return valid(0)
    if isinstance(valid, TextBatches):
        return valid.once()
    if valid is None and plan.patience is not None:
        raise ValueError("patience needs valid, to tell when training has stopped helping")
    return valid if valid is None or callable(valid) else _filled("valid", valid)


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
    comm: Any = None,
) -> TrainingResult:
    """Trains any model that has `forward`, `backward`, `params` and `grads`, and leaves the chosen weights in it.

    `batches` is a list, which is shuffled for each epoch, or a function from an epoch's number to its list. A batch is
    a `Batch`, or a tuple of the arguments of `forward`. `valid` is such a list, or a function that returns a number to
    minimise. `out` is a folder for the log, the checkpoints and the weights; `resume` goes on with the run in it.

    A model with `get_state`, `set_state` and `reset_state` gets a list in order, and starts each epoch without a state.
    With `comm`, a communicator of mpi4py, each of its ranks makes this same call, and they train one model together.
    """
    with ExitStack() as cleanup:
        team = cleanup.enter_context(working_together(comm))
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be an instance of one of fastseq's optimizers, not {optimizer!r}")
        if not isinstance(plan, TrainingPlan):
            raise TypeError(f"plan must be a TrainingPlan, not {type(plan).__name__}")
        if resume and out is None:
            raise ValueError("resume needs out, the folder of the run")
        valid = _checked_valid(valid, plan)
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()) if out is None else out)
        if team.leads:
            check_folder(folder, resume)
            folder.mkdir(parents=True, exist_ok=True)
            cleanup.enter_context(claimed(folder))
        cleanup.callback(np.random.set_state, np.random.get_state())
        cleanup.callback(setattr, optimizer, "lr", optimizer.lr)
        run = Run(model, optimizer, batches, plan, valid, folder, progress, team)
        cleanup.callback(run.report.close)
        try:
            return run.train()
        except FloatingPointError as error:
            advice = "Any checkpoint is untouched; a lower lr or a longer warm-up may help, in a new folder"
            raise FloatingPointError(
                f"training stopped after step {run.at.step}: {str(error).rstrip('?')}. {advice}"
            ) from None
