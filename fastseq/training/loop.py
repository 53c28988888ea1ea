"""`fit`, and the loop that it runs."""

import math
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from fastseq.backends.cpu.precision import get_precision, unless_chosen
from fastseq.backends.devices import to_cpu
from fastseq.files import StrPath, writing_to
from fastseq.layers.state import is_stateful, map_state, own_state
from fastseq.optim.gradients import clip_and_read
from fastseq.training import optimizer_state, resuming
from fastseq.training.checkpoints import LOG, Publisher, RunFolder, check_folder, check_no_weights
from fastseq.training.feed import Feed, Share
from fastseq.training.final_weights import FinalWeights
from fastseq.training.interrupts import deferring_interrupts, stop_for
from fastseq.training.plan import TrainingPlan
from fastseq.training.report import Record, Report, described, figures, read_log
from fastseq.training.run_weights import RunWeights
from fastseq.training.signatures import check_function
from fastseq.training.steps import Gradients, finite
from fastseq.training.team import Team, working_together
from fastseq.training.updates import check_optimizer, rate_of, settings_for_run, update_at_share
from fastseq.training.validation import Metrics, Scores, Validation

Reason = Literal["steps", "minutes", "patience", "callback"]
Callback = Callable[[Record, Any], object]


class TrainingResult(NamedTuple):
    steps: int
    stopped_by: Reason  # epochs count as steps
    weights: str  # which the model ends with: "last", "best", "average" or "earlier"
    valid_loss: float | None  # theirs
    log: list[Record]


@dataclass
class Run:
    """One call of `fit`, on one rank. Making it takes up the run in the folder, if there is one."""

    model: Any
    optimizer: Any
    weights: RunWeights
    feed: Feed
    plan: TrainingPlan  # whose `accumulate` counts all ranks' batches
    validation: Validation
    callback: Callback | None
    folder: RunFolder
    team: Team
    shown: bool
    scores: Scores = field(default_factory=dict)  # of the weights as they stand, if they have been measured
    caveats: set[str] = field(default_factory=set)  # that have been told

    def __post_init__(self) -> None:
        self.at = resuming.take_up(self.model, self.optimizer, self.weights, self.folder, self.team)
        self.saved_step = self.at.step
        self.carries_state = is_stateful(self.model)
        self.feed.open(self.at)
        self.total_steps = self.plan._total_steps(self.at, self.feed.length)
        self.gradients = Gradients(self.model, self.weights, self.team)
        self.origin = time.perf_counter() - self.at.seconds
        log = self.folder.path / LOG if self.team.leads else None
        self.report = Report(log, self.at, self.plan.max_minutes, self.shown and self.team.leads)

    def train(self) -> TrainingResult:
        self.announce()
        reason = self.limit_met()
        with deferring_interrupts() as signals:
            while reason is None and not any(self.team.gather(signals)):
                reason = self.advance()
            self.save()
        if numbers := [number for seen in self.team.gather(signals) for number in seen]:
            self.report.say(f"interrupted after step {self.at.step}")
            raise stop_for(numbers[0])
        assert reason is not None
        return self.finish(reason)

    def limit_named(self, reason: Reason) -> str:
        is_short = self.plan.max_steps is None or self.at.step < self.plan.max_steps
        return "epochs" if reason == "steps" and is_short else reason

    def announce(self) -> None:
        if layout := self.team.layout():
            self.report.say(layout)
        if self.at.precision not in (None, get_precision()):
            self.report.say(f"the run was in {self.at.precision}, and goes on in {get_precision()}")
        self.at.precision = get_precision()
        if self.at.step:
            self.report.say(f"resuming after step {self.at.step}")
            if reason := self.limit_met():
                self.report.say(
                    f"the run has already met its limit of {self.limit_named(reason)}; raise that to train further"
                )
                return
        # What matters only if the run is resumed is a line of progress. Once it does matter, it is a warning.
        tell = self.warn if self.at.step else self.note
        if self.feed.is_one_shot:
            tell(resuming.ONE_SHOT_CAVEAT)
        if self.folder.unsaved:
            tell(resuming.unsaved_caveat(self.folder.unsaved))

    def warn(self, caveat: str) -> None:
        self.caveats.add(caveat)
        if self.team.leads:
            warnings.warn(caveat, RuntimeWarning, stacklevel=5)  # at the call of fit

    def note(self, caveat: str) -> None:
        if self.folder.lasting and caveat not in self.caveats:
            self.caveats.add(caveat)
            self.report.say(caveat)

    def limit_met(self) -> Reason | None:
        if self.plan.patience is not None and self.at.stale >= self.plan.patience:
            return "patience"
        if self.total_steps is not None and self.at.step >= self.total_steps:
            return "steps"
        if self.plan.max_epochs is not None and self.at.epoch >= self.plan.max_epochs:
            return "steps"
        return "minutes" if self.plan._time_spent(self.at.seconds) >= 1 else None

    def advance(self) -> Reason | None:
        """One step, and all that follows it -> why the run ends here, if it does"""
        with self.keeping_the_steps():
            share = self.feed.take(self.at)
        if share is None:
            self.report.record_steps()
            return "steps"
        record = self.step(share)
        self.folder.check_in_place()
        if self.at.step % self.plan.log_every == 0 or self.limit_met():
            self.report.record_steps()

        is_checkpoint = self.at.step % self.plan.checkpoint_every == 0
        with self.keeping_the_steps():
            if is_checkpoint:
                record |= self.validate()
                self.at.recent_steps = [*self.at.recent_steps, self.at.step][-self.plan.average :]
            stopped = self.call_back(record)
        if stopped:
            self.report.record_steps()
        if is_checkpoint:
            self.save()
        return "callback" if stopped else self.limit_met()

    def step(self, share: Share) -> Record:
        at, plan, team = self.at, self.plan, self.team
        if at.batch == 0:
            self.total_steps = plan._total_steps(at, self.feed.length)
            if self.carries_state:
                self.model.reset_state()
        rank_seed = [0, team.rank] if team.rank else []
        np.random.seed([plan.seed, at.step, *rank_seed])  # so that dropout needs no saved state
        with self.keeping_the_steps():
            own_loss, grads, tokens = self.gradients.compute(share.own)
        lr = None
        if tokens:  # or the step only moves on
            own_loss = clip_and_read(grads, plan.max_grad or math.inf, own_loss)  # which also finds NaN
            own_loss = finite("training loss", own_loss)
            share_of_rate = plan._share_of_rate(at.step + 1, self.total_steps, at.seconds)
            lr = update_at_share(self.optimizer, self.weights.trained, grads, share_of_rate)

        loss = sum(team.gather(own_loss))
        at.step += 1
        at.batch += share.total
        at.seconds = team.from_leader(lambda: time.perf_counter() - self.origin)
        self.scores = {}
        self.report.step(loss, tokens, lr, self.total_steps)
        return self.report.position() | {"loss": loss, "tokens": tokens} | self.report.rate()

    @contextmanager
    def keeping_the_steps(self) -> Iterator[None]:
        """A bad batch, or a fault in the caller's code, is no reason to lose the training so far."""
        state = self.model.get_state() if self.carries_state else None
        try:
            yield
        except Exception as error:
            if not isinstance(error, FloatingPointError) and self.team.size == 1:  # other ranks would not be there
                if state is not None:
                    self.model.set_state(state)
                self.save()
            raise

    def validate(self) -> Record:
        at = self.at
        loss = self.validation.loss()
        self.scores = self.validation.scores()
        found = figures(loss, self.scores)
        if not found:
            return found
        self.weights.check_unchanged()
        phrases = described(loss, self.scores)
        if loss is not None:
            at.stale += 1
            if at.best_loss is None or loss < at.best_loss:
                at.best_step = at.step
                at.best_loss = loss
                at.stale = 0
                phrases.insert(1, "the best so far")
        self.report.record(**found)
        self.report.say(", ".join([f"step {at.step}", *phrases]))
        return found

    def call_back(self, record: Record) -> bool:
        """-> whether any rank's callback stops the run. Only True does, since many a call returns something else."""
        if self.callback is None:
            return False
        with own_state(self.model):
            answer = self.callback(record, self.model)
        self.weights.check_unchanged()
        return any(self.team.gather(answer is True or answer is np.True_))

    def save(self) -> None:
        if self.saved_step == self.at.step:
            return
        if self.carries_state:
            self.folder.states = self.team.gather(map_state(to_cpu, self.model.get_state()))
        self.at.current_lr = rate_of(self.optimizer)
        self.team.from_leader(partial(self.folder.save, self.at))
        self.saved_step = self.at.step
        if unsaved := optimizer_state.capture(self.optimizer, self.weights.stored).unsaved:
            self.note(resuming.unsaved_caveat(unsaved))

    def finish(self, reason: Reason) -> TrainingResult:
        """Leaves no trace in the checkpoint, so a run with a higher limit goes on as if it had never stopped."""
        last_loss = self.validation.loss()
        if self.at.step not in self.at.recent_steps:
            self.scores = self.validation.scores()
            if found := figures(last_loss, self.scores):
                self.report.record(**found)
        final = FinalWeights(self.weights, self.folder, self.validation, self.team)
        chosen = final.choose(self.at, self.plan.average, last_loss)
        if chosen.name != "last" or not self.scores:
            self.scores = self.validation.scores()
        if self.carries_state:
            self.model.reset_state()
        self.team.from_leader(self.folder.publish)

        final_metrics = {"final_metrics": self.scores} if self.scores else {}
        self.report.record(stopped_by=reason, weights=chosen.name, final_loss=chosen.loss, **final_metrics)
        phrases = described(chosen.loss, self.scores)
        quality = f", with {', '.join(phrases)}" if phrases else ""
        self.report.say(
            f"stopped by {self.limit_named(reason)} after step {self.at.step}; kept the {chosen.name} weights{quality}"
        )
        log = self.team.from_leader(partial(read_log, self.folder.path / LOG))
        return TrainingResult(self.at.step, reason, chosen.name, chosen.loss, log)


def fit(
    model: Any,
    optimizer: Any,
    batches: Any,
    plan: TrainingPlan,
    *,
    valid: Any = None,
    metrics: Metrics | None = None,
    callback: Callback | None = None,
    lr_scale: Mapping[str, float] | None = None,
    weight_decay: Mapping[str, float] | None = None,
    out: StrPath | None = None,
    save: Publisher | None = None,
    resume: bool = False,
    progress: bool = True,
    comm: Any = None,
) -> TrainingResult:
    """Trains any model that has `forward`, `backward`, `params` and `grads`, and leaves the chosen weights in it.

    `optimizer` has `update(params, grads)`, and is given the weights that are not frozen. `lr_scale` and `weight_decay`
    go from patterns over the weights' names to numbers; the last pattern that matches wins.

    `batches` is a list, which is shuffled for each epoch, any other iterable, or a function from an epoch's number to
    either. A batch is a `Batch`, or a tuple of the arguments of `forward`. `valid` is such batches, or a function that
    returns a number to minimise. `metrics` names functions of the model, which run at each validation.
    `callback(record, model)` runs after each step, and stops the run by returning True. `out` is a folder for the log,
    the checkpoints and the weights; `resume` goes on with the run in it. `save(folder)` writes the model in a form of
    the caller's own, such as an adapter, in place of its whole weight file.

    A model with `get_state`, `set_state` and `reset_state` gets a list in order, and starts each epoch without a state.
    With `comm`, a communicator of mpi4py, each of its ranks makes this same call, and they train one model together.
    """
    with ExitStack() as cleanup:
        team = cleanup.enter_context(working_together(comm))
        cleanup.callback(np.random.set_state, np.random.get_state())
        if not isinstance(plan, TrainingPlan):
            raise TypeError(f"plan must be a TrainingPlan, not {type(plan).__name__}")
        check_optimizer(optimizer, plan)
        if callback is not None:
            check_function("callback", callback, "record", "model")
        if save is not None:
            check_function("save", save, "folder")
        if (resume or save) and out is None:
            raise ValueError(f"{'resume' if resume else 'save'} needs out, the folder of the run")
        plan = replace(plan, accumulate=plan.accumulate * team.size)
        weights = RunWeights(model)
        cleanup.enter_context(settings_for_run(optimizer, weights, lr_scale, weight_decay))
        feed = Feed(batches, plan, team, in_order=is_stateful(model))
        validation = Validation(model, valid, metrics, plan, team)

        path = Path(cleanup.enter_context(tempfile.TemporaryDirectory()) if out is None else out)
        if team.leads:
            cleanup.enter_context(writing_to(path))
            check_folder(path, resume)
            if save is not None:
                check_no_weights(path)
        folder = RunFolder(path, weights, optimizer, out is not None, save)
        run = Run(model, optimizer, weights, feed, plan, validation, callback, folder, team, progress)
        cleanup.callback(run.report.close)
        cleanup.enter_context(unless_chosen(run.at.precision))
        try:
            return run.train()
        except FloatingPointError as error:
            advice = "A lower lr or a longer warm-up may help"
            if run.saved_step and out is not None:
                advice += ", in a new folder; this one's checkpoint is untouched"
            raise FloatingPointError(
                f"training stopped after step {run.at.step}: {str(error).rstrip('?')}. {advice}"
            ) from None
