"""`fit`, and the loop that it runs."""

import errno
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
from fastseq.backends.devices import on_gpu, to_cpu
from fastseq.files import StrPath
from fastseq.interrupts import deferring_interrupts, exception_for_signal
from fastseq.io.layout import LOG, WEIGHTS
from fastseq.io.writer import locked
from fastseq.layers.state import is_stateful, map_state, own_state
from fastseq.optim.gradients import clip_and_read
from fastseq.training import optimizer_state, resuming
from fastseq.training.checkpoints import Publisher, RunFolder, check_folder
from fastseq.training.data_loader import DataLoader, Shard
from fastseq.training.final_weights import FinalWeights
from fastseq.training.plan import TrainingPlan
from fastseq.training.process_group import ProcessGroup, open_process_group
from fastseq.training.report import Record, Report, read_log, validation_fields, validation_phrases
from fastseq.training.run_weights import RunWeights
from fastseq.training.signatures import check_function
from fastseq.training.steps import Gradients, finite
from fastseq.training.updates import check_optimizer, get_lr, settings_for_run, update_with_lr_factor
from fastseq.training.validation import Metrics, MetricValues, Validation

Reason = Literal["steps", "minutes", "patience", "callback"]
Callback = Callable[[Record, Any], object]


class TrainingResult(NamedTuple):
    steps: int
    stopped_by: Reason  # reaching max_epochs is reported as "steps"
    weights: str  # which weights the model ends with: "last", "best", "average" or "earlier"
    valid_loss: float | None  # the validation loss of those weights
    log: list[Record]


@dataclass
class Run:
    """One call of `fit` on one rank. Creating it resumes the run in the folder, if there is one."""

    model: Any
    optimizer: Any
    weights: RunWeights
    loader: DataLoader
    plan: TrainingPlan  # its `accumulate` counts the batches of all ranks
    validation: Validation
    callback: Callback | None
    folder: RunFolder
    group: ProcessGroup
    show_progress: bool
    unit: str
    metric_values: MetricValues = field(default_factory=dict)  # the metrics of the current weights, if computed
    caveats: set[str] = field(default_factory=set)  # the caveats already shown to the user

    def __post_init__(self) -> None:
        self.progress = resuming.restore_run(self.model, self.optimizer, self.weights, self.folder, self.group)
        self.saved_step = self.progress.step
        self.carries_state = is_stateful(self.model)
        self.loader.open(self.progress)
        self.total_steps = self.plan._total_steps(self.progress, self.loader.length)
        self.gradients = Gradients(self.model, self.weights, self.group)
        self.start_time = time.perf_counter() - self.progress.seconds
        log = self.folder.path / LOG if self.group.is_rank_zero else None
        is_shown = self.show_progress and self.group.is_rank_zero
        self.report = Report(log, self.progress, self.plan.max_minutes, is_shown, self.unit)

    def train(self) -> TrainingResult:
        self.announce()
        reason = self.limit_met()
        with deferring_interrupts() as signals:
            while reason is None and not any(self.group.all_gather(signals)):
                reason = self.advance()
            self.save()
        if numbers := [number for seen in self.group.all_gather(signals) for number in seen]:
            self.report.say(f"interrupted after step {self.progress.step}")
            raise exception_for_signal(numbers[0])
        assert reason is not None
        return self.finish(reason)

    def limit_name(self, reason: Reason) -> str:
        is_short = self.plan.max_steps is None or self.progress.step < self.plan.max_steps
        return "epochs" if reason == "steps" and is_short else reason

    def announce(self) -> None:
        if layout := self.group.layout():
            self.report.say(layout)
        precision = "float32" if on_gpu(self.weights.trained[0]) else get_precision()
        if self.progress.precision not in (None, precision):
            self.report.say(f"the run was in {self.progress.precision}, and continues in {precision}")
        self.progress.precision = precision
        if self.progress.step:
            self.report.say(f"resuming after step {self.progress.step}")
            if reason := self.limit_met():
                self.report.say(
                    f"the run has already met its limit of {self.limit_name(reason)}; raise that to train further"
                )
                return
        # A caveat about resuming is only a progress message in a new run, but a warning in a resumed one.
        show = self.warn if self.progress.step else self.note
        if self.loader.is_one_shot:
            show(resuming.ONE_SHOT_CAVEAT)
        if self.folder.unsaved:
            show(resuming.unsaved_caveat(self.folder.unsaved))

    def warn(self, caveat: str) -> None:
        self.caveats.add(caveat)
        if self.group.is_rank_zero:
            warnings.warn(caveat, RuntimeWarning, stacklevel=5)  # points at the call of fit

    def note(self, caveat: str) -> None:
        if self.folder.persistent and caveat not in self.caveats:
            self.caveats.add(caveat)
            self.report.say(caveat)

    def limit_met(self) -> Reason | None:
        if self.plan.patience is not None and self.progress.stale >= self.plan.patience:
            return "patience"
        if self.total_steps is not None and self.progress.step >= self.total_steps:
            return "steps"
        if self.plan.max_epochs is not None and self.progress.epoch >= self.plan.max_epochs:
            return "steps"
        return "minutes" if self.plan._time_spent(self.progress.seconds) >= 1 else None

    def advance(self) -> Reason | None:
        """Runs one step, then logs, validates and saves if due. Returns the reason to stop, or None to continue."""
        with self.saving_on_error():
            shard = self.loader.take(self.progress)
        if shard is None:
            self.report.record_steps()
            return "steps"
        record = self.step(shard)
        self.folder.check_not_moved()
        if self.progress.step % self.plan.log_every == 0 or self.limit_met():
            self.report.record_steps()

        is_checkpoint = self.progress.step % self.plan.checkpoint_every == 0
        with self.saving_on_error():
            if is_checkpoint:
                record |= self.validate()
                self.progress.recent_steps = [*self.progress.recent_steps, self.progress.step][-self.plan.average :]
            stopped = self.call_back(record)
        if stopped:
            self.report.record_steps()
        if is_checkpoint:
            self.save()
        return "callback" if stopped else self.limit_met()

    def step(self, shard: Shard) -> Record:
        progress, plan, group = self.progress, self.plan, self.group
        if progress.batch == 0:
            self.total_steps = plan._total_steps(progress, self.loader.length)
            if self.carries_state:
                self.model.reset_state()
        rank_seed = [0, group.rank] if group.rank else []
        np.random.seed([plan.seed, progress.step, *rank_seed])  # so that dropout needs no saved RNG state
        with self.saving_on_error():
            local_loss, grads, tokens = self.gradients.compute(shard.own)
        lr = None
        if tokens:  # a step without target tokens skips the update
            decays_all = getattr(self.optimizer, "weight_decay", 0) and not getattr(
                self.optimizer, "weight_decays", None
            )
            if progress.step == 0 and decays_all:
                self.weights.refuse_idle_models(grads)
            local_loss = clip_and_read(grads, plan.max_grad or math.inf, local_loss)  # this also detects NaN
            local_loss = finite("training loss", local_loss)
            lr_factor = plan._lr_factor(progress.step + 1, self.total_steps, progress.seconds)
            lr = update_with_lr_factor(self.optimizer, self.weights.trained, grads, lr_factor)

        loss = sum(group.all_gather(local_loss))
        progress.step += 1
        progress.batch += shard.total
        progress.seconds = group.run_on_rank_zero(lambda: time.perf_counter() - self.start_time)
        self.metric_values = {}
        self.report.step(loss, tokens, lr, self.total_steps)
        return self.report.position() | {"loss": loss, "tokens": tokens} | self.report.lr_record()

    @contextmanager
    def saving_on_error(self) -> Iterator[None]:
        """Saves a checkpoint if a bad batch or the caller's code raises, so that the training so far is not lost."""
        state = self.model.get_state() if self.carries_state else None
        try:
            yield
        except Exception as error:
            cannot_save = isinstance(error, FloatingPointError) or getattr(error, "errno", None) == errno.ENOSPC
            if not cannot_save and self.group.size == 1:  # other ranks would not join in
                if state is not None:
                    self.model.set_state(state)
                self.save()
            raise

    def validate(self) -> Record:
        progress = self.progress
        loss = self.validation.loss()
        self.metric_values = self.validation.metric_values()
        found = validation_fields(loss, self.metric_values)
        if not found:
            return found
        self.weights.check_unchanged()
        phrases = validation_phrases(loss, self.metric_values)
        if loss is not None:
            progress.stale += 1
            if progress.best_loss is None or loss < progress.best_loss:
                progress.best_step = progress.step
                progress.best_loss = loss
                progress.stale = 0
                phrases.insert(1, "the best so far")
        self.report.record(**found)
        self.report.say(", ".join([f"step {progress.step}", *phrases]))
        return found

    def call_back(self, record: Record) -> bool:
        """Returns whether any rank's callback returned True. Other truthy values, often incidental, do not count."""
        if self.callback is None:
            return False
        with own_state(self.model):
            answer = self.callback(record, self.model)
        self.weights.check_unchanged()
        return any(self.group.all_gather(answer is True or answer is np.True_))

    def save(self) -> None:
        if self.saved_step == self.progress.step:
            return
        if self.carries_state:
            self.folder.states = self.group.all_gather(map_state(to_cpu, self.model.get_state()))
        self.weights.find_buffers(self.group)
        self.progress.current_lr = get_lr(self.optimizer)
        self.group.run_on_rank_zero(partial(self.folder.save, self.progress))
        self.saved_step = self.progress.step
        if unsaved := optimizer_state.capture(self.optimizer, self.weights.params).unsaved:
            self.note(resuming.unsaved_caveat(unsaved))

    def finish(self, reason: Reason) -> TrainingResult:
        """Chooses the final weights without changing the checkpoint, so that a resumed run acts as if never stopped."""
        step = self.progress.step
        last_loss = self.validation.loss()
        if step not in self.progress.recent_steps:
            self.metric_values = self.validation.metric_values()
            if found := validation_fields(last_loss, self.metric_values):
                self.report.record(**found)
        final = FinalWeights(self.weights, self.folder, self.validation, self.group)
        chosen = final.choose(self.progress, self.plan.average, last_loss)
        if chosen.name != "last" or not self.metric_values:
            self.metric_values = self.validation.metric_values()
        if self.carries_state:
            self.model.reset_state()
        self.group.run_on_rank_zero(self.folder.publish)

        final_metrics = {"final_metrics": self.metric_values} if self.metric_values else {}
        self.report.record(stopped_by=reason, weights=chosen.name, final_loss=chosen.loss, **final_metrics)
        phrases = validation_phrases(chosen.loss, self.metric_values)
        quality = f", with {', '.join(phrases)}" if phrases else ""
        self.report.say(
            f"stopped by {self.limit_name(reason)} after step {step}; kept the {chosen.name} weights{quality}"
        )
        log = self.group.run_on_rank_zero(partial(read_log, self.folder.path / LOG))
        return TrainingResult(step, reason, chosen.name, chosen.loss, log)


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
    unit: str = "tokens",
    comm: Any = None,
) -> TrainingResult:
    """Train a model, with optional validation, checkpoints and resuming.

    The model is left with the weights that have the lowest validation loss. Without `valid`, it is left with the last
    weights, or with the average if the plan asks for one. See :doc:`/docs/training` for a guide.

    Parameters
    ----------
    model : object
        Any object with `forward`, `backward`, `params` and `grads`. Its `forward` returns the mean loss of a batch.
    optimizer : object
        An `Optimizer`, or any object with ``update(params, grads)``. It is given the weights that are not frozen, with
        each tied weight once.
    batches : list, iterable or callable
        Each batch is a tuple of the arguments of `forward`, or a `Batch`. A list is shuffled for every epoch, and any
        other iterable is read in order. A function takes the epoch, counted from 0, and returns that epoch's batches,
        which are read in order.
    plan : TrainingPlan
        The limits, the learning rate schedule, and how often to validate.
    valid : list, iterable or callable, optional
        The validation batches, in any form that `batches` accepts. They must come to an end. A function of the epoch is
        always called with 0. An iterator is read once and cached, up to 100,000 batches or 1 GiB. A function with no
        arguments may return batches, or the number to minimise.
    metrics : dict of str to callable, optional
        Functions that take the model and return a number. They run at each validation, even without `valid`, and on
        the final weights. They are printed and logged, but affect neither early stopping nor the choice of weights.
    callback : callable, optional
        Called as ``callback(record, model)`` after each step and its validation, and before its checkpoint. The record
        is a dict with `version`, `step` and `epoch` (both counted from 1), `seconds`, and the step's `loss`, `tokens`
        and `lr`. After a validation it also has `valid_loss` and `metrics`. Return True to stop the run; no other value
        stops it.
    lr_scale : dict of str to float, optional
        Learning rate multipliers, keyed by the name patterns of `Layer.freeze`. If several patterns match a weight, the
        last one wins. A tied weight matches under any of its names. A pattern that matches nothing is an error.
    weight_decay : dict of str to float, optional
        Decoupled weight decay, keyed in the same way. Other weights keep the optimizer's default. This argument and
        `lr_scale` need an `Optimizer` that does not override `update`.
    out : str or path, optional
        A folder for the weights, the log and the checkpoints. It is refused if another process is using it, or if it
        already holds a run and `resume` is false.
    save : callable, optional
        Called as ``save(folder)`` to write the model in another format, such as an adapter. Its files go into
        `out` in place of ``model.safetensors``, and the trainable weights go into ``checkpoints/chosen.safetensors``.
    resume : bool, default False
        Continue the run in `out`, or start one if there is none.
    progress : bool, default True
        Report progress on standard error. A terminal gets a bar with the speed and the time left; anything else gets
        plain lines.
    unit : str, default "tokens"
        What the speed in the progress report counts, such as "examples" for a classifier.
    comm : mpi4py communicator, optional
        Train one model on several processes, each of which makes the same call. See :doc:`/docs/scaling`.

    Returns
    -------
    steps : int
        The number of steps taken. The result is a named tuple of these five fields.
    stopped_by : {"steps", "minutes", "patience", "callback"}
        Why training ended. Reaching `max_epochs` is reported as "steps".
    weights : {"last", "best", "average", "earlier"}
        Which weights the model was left with: the last step's, the best checkpoint's, or the average of the final
        checkpoints. "earlier" means that a finished run was resumed, and its previous final weights are still the best.
    valid_loss : float or None
        The validation loss of those weights.
    log : list of dict
        The records of ``log.jsonl``.

    Raises
    ------
    FloatingPointError
        If a loss or a gradient is NaN or inf. No checkpoint is overwritten.
    ValueError
        If every weight is frozen, or if `batches` is an iterator that ends before the plan's limit.
    RuntimeError
        If a callback freezes, unfreezes, moves or replaces weights or layers.

    Notes
    -----
    If a batch is invalid, or one of your functions raises, the run is saved before the error reaches you. Under MPI it
    is not saved.

    Validation batches and metrics run under `no_backward` and `no_dropout`, and `forward` gets ``train_flg=False`` if
    it takes that argument. A `valid` function that computes the loss itself also runs without dropout, but it may call
    `backward`.

    A model with `get_state`, `set_state` and `reset_state`, such as `Rnnlm` or `TransformerXL`, carries a state from
    batch to batch. Its list of batches is not shuffled. Each epoch, validation and callback starts without a state,
    and validations and callbacks leave the training state as it was.

    `fit` seeds NumPy's global random generator for each epoch, batch and step, and restores it at the end. It also
    restores the optimizer's `lr`.

    Examples
    --------
    >>> ids = (np.arange(9)[:, None] + np.arange(7)) % 9
    >>> batches = [(ids[:, :-1], ids[:, 1:])]
    >>> model = fastseq.GPT(9, d_model=16, n_heads=2, n_layers=1, d_ff=32, max_len=6)
    >>> plan = fastseq.TrainingPlan(max_steps=20)
    >>> result = fastseq.fit(model, fastseq.AdamW(0.01), batches, plan, progress=False)
    >>> result.steps, result.stopped_by, result.weights
    (20, 'steps', 'last')
    """
    with ExitStack() as cleanup:
        group = cleanup.enter_context(open_process_group(comm))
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
        plan = replace(plan, accumulate=plan.accumulate * group.size)
        weights = RunWeights(model)
        cleanup.enter_context(settings_for_run(optimizer, weights, lr_scale, weight_decay))
        loader = DataLoader(batches, plan, group, in_order=is_stateful(model))
        validation = Validation(model, valid, metrics, plan, group)

        path = Path(cleanup.enter_context(tempfile.TemporaryDirectory()) if out is None else out)
        if group.is_rank_zero and out is not None:
            cleanup.enter_context(locked(path))
            check_folder(path, resume, [WEIGHTS if save is None else "*.safetensors"])
        folder = RunFolder(path, weights, optimizer, out is not None, save)
        run = Run(model, optimizer, weights, loader, plan, validation, callback, folder, group, progress, unit)
        cleanup.callback(run.report.close)
        if run.progress.step:  # a resumed run keeps its precision
            cleanup.enter_context(unless_chosen(run.progress.precision or "float32"))
        try:
            return run.train()
        except FloatingPointError as error:
            advice = "A lower lr or a longer warm-up may help"
            if run.saved_step and out is not None:
                advice += ", in a new folder; this one's checkpoint is untouched"
            raise FloatingPointError(
                f"training stopped after step {run.progress.step}: {str(error).rstrip('?')}. {advice}"
            ) from None
