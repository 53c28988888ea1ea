"""The driver of `train lm`, `train translation` and `finetune`: it starts or resumes a `Job`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from fastseq import checks
from fastseq.files import StrPath, relative_path, write_json
from fastseq.io import layout
from fastseq.io.older_formats import FINETUNE, resumed_run
from fastseq.io.parsing import Json, read_json, versioned
from fastseq.io.writer import locked
from fastseq.layers.base import Layer
from fastseq.layers.fresh import seeded
from fastseq.notices import adding_up_notices
from fastseq.tasks.base import Task
from fastseq.training.checkpoints import check_folder, has_checkpoint
from fastseq.training.loop import fit
from fastseq.training.plan import TrainingPlan
from fastseq.training.process_group import ProcessGroup, open_process_group
from fastseq.training.report import as_text, speaker
from fastseq.training.settings import OptimizerSettings, Settings, checked_changes, resumed
from fastseq.training.validation import Metrics, Validation
from fastseq.weights.comparing import deciding_settings, refuse_changed_settings
from fastseq.weights.lora import lora_layers
from fastseq.weights.moving import Device

SAVED_FILES = layout.MODEL_FILES + layout.TOKENIZER_FILES
# What a run writes before its first checkpoint.
FIRST_FILES = layout.LOG, f"{layout.CHECKPOINTS}/step-*", f"{layout.CHECKPOINTS}/{layout.TOKENIZER}", layout.RUN


@dataclass(kw_only=True)
class RunRecord:
    """The contents of `fastseq_run.json`. A later field's default must give the behaviour of runs that lack it."""

    job: str
    base: Json  # the name and revision of the model that the run started from
    preset: str | None = None
    settings: Settings = field(default_factory=dict)
    checksums: dict[str, str] = field(default_factory=dict)
    vocab_size: int | None = None
    generation: Json | None = None
    architecture: Json | None = None
    # Runs of earlier releases read and split their data in other ways, and still do so when resumed.
    cuts_between_words: bool = True
    splits_duplicates: bool = False


class Run(NamedTuple):
    out: Path
    record: RunRecord
    is_new: bool
    group: ProcessGroup
    say: Callable[[str], None]


class Data(NamedTuple):
    batches: Any
    valid: Any  # None if nothing could be held out
    metrics: Metrics | None = None
    objective: Layer | None = None  # a layer around the model that computes the loss, unless the model's own does


class Job:
    """The steps that differ between the training commands."""

    task: Task  # set by `prepare`
    reports_first_loss = False
    unit = "tokens"  # what the loss is a mean over

    def __init__(self, run: Run) -> None:
        self.run = run

    def new_settings(self, changes: Settings) -> Settings:
        """Returns the settings of a new run: its defaults, with these changes."""
        raise NotImplementedError

    def resumed_settings(self, saved: Settings, changes: Settings) -> Settings:
        return resumed(saved, changes)

    def checksums(self) -> dict[str, str]:
        """Returns a checksum of each data file, by which a run refuses to resume on other data."""
        raise NotImplementedError

    def prepare(self) -> Data:
        """Builds `task` and the batches, and fills in any settings that depend on them."""
        raise NotImplementedError

    def save(self, staging: Path) -> None:
        """Writes the model as it is now, during training or after it."""
        if lora_layers(self.task._model):
            self.task._save_adapter(staging)
        else:
            self.task.save(staging)

    def finished_task(self) -> Task:
        return self.task


def _read_record(out: Path) -> RunRecord | None:
    path = out / layout.RUN
    content = versioned(read_json(path), path, 1, "base", "settings") if path.exists() else resumed_run(out)
    try:
        return RunRecord(**{key: x for key, x in content.items() if key != "version"}) if content else None
    except TypeError as error:
        raise ValueError(f"{path} is damaged, or needs a newer fastseq: {error}") from None


@contextmanager
def _claiming(out: Path, job: str, resume: bool) -> Iterator[RunRecord | None]:
    """Lock the folder, and yield the record of any run to resume. Clean up if no checkpoint gets written."""
    with locked(out):
        if has_checkpoint(out):
            check_folder(out, resume, SAVED_FILES)
            if (record := _read_record(out)) is None or record.job != job:
                raise ValueError(f"the run in {out} was not begun by {job}; choose another folder")
            yield record
            return
        was_killed = (out / layout.RUN).exists() and _read_record(out) is not None  # its files may be replaced
        check_folder(out, resume, [*SAVED_FILES, FINETUNE, *(() if was_killed else FIRST_FILES)])
        try:
            yield None
        finally:
            with suppress(OSError):  # the folder of checkpoints may be absent, or in use
                for name in [] if has_checkpoint(out) else layout.found_in(out, FIRST_FILES):
                    (out / name).unlink()
                (out / layout.CHECKPOINTS).rmdir()


def _base_record(base: StrPath | None, revision: str | None, out: Path, saved: Json | None) -> Json:
    """A folder is recorded by relative paths, so that a project can move. A resumed run must name the same base."""
    if base is None:
        return saved or {"name": None}
    path = Path(base).resolve()
    if saved and path not in (Path(str(saved.get("name"))).resolve(), (out / str(saved.get("from_run"))).resolve()):
        raise ValueError(f"the run in {out} did not start from {base}, but from {saved.get('name') or 'no model'}")
    if not path.is_dir():
        return {"name": str(base), "revision": revision or (saved or {}).get("revision")}
    return {"name": relative_path(path, Path.cwd()), "revision": revision, "from_run": relative_path(path, out)}


def run_job(
    name: str,
    make_job: Callable[[Run], Job],
    out: StrPath,
    *,
    base: StrPath | None,
    revision: str | None = None,
    preset: str | None = None,
    settings: Mapping[str, Mapping[str, Any]] | None,
    resume: bool,
    progress: bool,
    device: Device,
    comm: Any,
) -> Any:
    """Trains the job's model in the folder `out`, and returns its `task`."""
    out = Path(out)
    changes = checked_changes(settings)
    with open_process_group(comm) as group, ExitStack() as cleanup:
        say = speaker(progress and group.is_rank_zero)
        saved = group.run_on_rank_zero(lambda: cleanup.enter_context(_claiming(out, name, resume)))
        record = saved or RunRecord(job=name, base={}, preset=preset)
        record.base = _base_record(base, revision, out, saved.base if saved else None)
        if saved and preset and saved.preset not in (None, preset):
            raise ValueError(f"the run has the preset {saved.preset!r}, and cannot be resumed with {preset!r}")
        job = make_job(Run(out, record, saved is None, group, say))
        move = group.mover(device)
        record.settings = job.resumed_settings(saved.settings, changes) if saved else job.new_settings(changes)
        if (checksums := job.checksums()) != record.checksums and saved:
            raise ValueError(f"the run in {out} was trained or validated on other data, so it cannot be resumed")
        record.checksums = checksums
        if resume:
            say("the run keeps its own settings" if saved else f"{out} has no checkpoint yet, so a new run begins")

        training = record.settings["training"]
        with seeded(checks.whole_number("seed", training.get("seed"), 0, 2**32 - 1)):
            with adding_up_notices(group.is_rank_zero):
                data = job.prepare()
            model = job.task._model
            refuse_changed_settings(f"the run in {out}", model, record.architecture)
            record.architecture = deciding_settings(model)
            plan = TrainingPlan(**training)
            plan = replace(plan, patience=None) if data.valid is None else plan
            optimizer = OptimizerSettings(**record.settings["optimizer"]).build(model)
            move(model)
            trained = data.objective or model
            if job.reports_first_loss and not saved and data.valid is not None:
                loss = Validation(trained, data.valid, None, plan, group).loss()
                say(f"before training, validation loss {as_text(loss or 0.0, 4)}")
        job.task._saved["data"] = record.settings.get("data") or record.settings["text"]
        group.run_on_rank_zero(lambda: write_json(out / layout.RUN, {"version": 1} | asdict(record)))
        options = {"out": out, "save": job.save, "resume": True, "progress": progress, "comm": comm}
        fit(trained, optimizer, data.batches, plan, valid=data.valid, metrics=data.metrics, unit=job.unit, **options)
        return job.finished_task()
