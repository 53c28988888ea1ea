import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from fastseq import checks
from fastseq.data.images import labelled_images
from fastseq.data.records import Record, Rows, read_records
from fastseq.files import StrPath
from fastseq.io import hub
from fastseq.io.adapters import Adapter, save_adapter
from fastseq.layers.sequential import BlockStack
from fastseq.models.vit import ViT
from fastseq.optim.optimizers import AdamW
from fastseq.optim.ties import untied
from fastseq.tasks.finetuning import record
from fastseq.tasks.finetuning.decoders import DecoderJob
from fastseq.tasks.finetuning.encoders import EncoderJob
from fastseq.tasks.finetuning.images import ImageJob
from fastseq.tasks.finetuning.jobs import Files, Job
from fastseq.tasks.finetuning.settings import Method, choose_plan, given_settings
from fastseq.tasks.finetuning.text_to_text import TextToTextJob
from fastseq.tasks.model_kinds import family_of, is_encoder, is_text_to_text, reads_text
from fastseq.tasks.vision.classifier import OnError
from fastseq.training.folder import seeded
from fastseq.training.loop import fit
from fastseq.training.plan import TrainingPlan
from fastseq.training.process_group import open_process_group
from fastseq.training.report import as_text, speaker
from fastseq.training.run_start import locked_folder
from fastseq.training.settings import Settings
from fastseq.training.validation import Validation
from fastseq.weights.lora import add_lora, merge_lora
from fastseq.weights.moving import Device
from fastseq.weights.quantizing import is_quantized


def _base_of(model: StrPath, revision: str | None, out: Path, saved: Mapping[str, Any]) -> hub.ModelFiles:
    """Finds the base model's files. A resumed run uses the commit that it started from."""
    base = hub.ModelFiles(model, revision)
    if saved and base.origin().name != saved["base"].get("name"):
        raise ValueError(f"the run in {out} started from {saved['base'].get('name')}, not from {model}")
    if saved and revision is None:
        base = hub.ModelFiles(model, saved["base"].get("revision"))
    if Adapter.in_place_of_model(base) is not None:
        raise ValueError(f"{model} is an adapter; `fastseq export` makes a model of it that can be fine-tuned again")
    return base


def _is_folder(source: Rows | None) -> bool:
    return isinstance(source, str | os.PathLike) and source != "" and Path(source).is_dir()


def _records(source: Any, encoding: str, name: str) -> list[Record]:
    return labelled_images(source) if _is_folder(source) else read_records(source, encoding, name)


def _job_for(base: hub.ModelFiles, sources: list[Rows]) -> type[Job]:
    if family_of(base) is ViT:
        if not all(map(_is_folder, sources)):
            raise ValueError(f"{base.name} is a ViT, which learns from a folder with one subfolder of images per class")
        return ImageJob
    if not reads_text(base):
        raise ValueError(f"{base.name} is a {family_of(base).__name__}, which finetune does not train; fit does")
    if any(map(_is_folder, sources)):
        raise ValueError(f"{base.name} reads text, so it needs a file of examples; a folder of images needs a ViT")
    return EncoderJob if is_encoder(base) else TextToTextJob if is_text_to_text(base) else DecoderJob


def _start(kind: type[Job], base: hub.ModelFiles, files: Files, settings: Settings) -> Job:
    job = kind(base, files, settings)
    options = settings["model"]
    for layer in job.model.named_layers().values():
        if isinstance(layer, BlockStack):
            layer.recompute = checks.flag("recompute", options["recompute"])
    if options["method"] == "lora":
        add_lora(job.model, options["rank"], options["alpha"], options["dropout"])
        for head in job.model.head_layers:  # even a head that the checkpoint had
            getattr(job.model, head).unfreeze()
    return job


def _save_adapter(job: Job, folder: Path) -> None:
    save_adapter(job.model, folder)
    job.save_beside_adapter(folder)


def finetune(
    model: StrPath,
    train: Rows,
    out: StrPath,
    *,
    valid: Rows | None = None,
    method: Method | None = None,
    settings: Mapping[str, Mapping[str, Any]] | None = None,
    revision: str | None = None,
    encoding: str = "utf-8",
    resume: bool = False,
    progress: bool = True,
    device: Device = "cpu",
    comm: Any = None,
    on_error: OnError = None,
) -> Any:
    """Trains a pretrained model on a file or on dicts, and returns a `TextGenerator`, `Classifier` or `Translator`.

    `out` receives an adapter for the method "lora", and a checkpoint for "full". Without `valid`, some examples are
    held out. `settings` has the sections of the TOML file, and `comm` is passed to `fit`.

    A ViT takes a folder with one subfolder per class, and returns an `ImageClassifier`. An unreadable image raises an
    error, unless `on_error` is given, which is then called with the error.
    """
    out = Path(out)
    with open_process_group(comm) as group, locked_folder(out, group):
        say = speaker(progress and group.is_rank_zero)
        move = group.mover(device)
        changes = {} if settings is None else settings
        if not isinstance(changes, Mapping) or not all(isinstance(section, Mapping) for section in changes.values()):
            raise TypeError("settings must be a dict of sections, each of which is a dict")
        if method is not None:
            changes = {**changes, "model": {**changes.get("model", {}), "method": method}}
        saved = group.run_on_rank_zero(partial(record.saved_run, out, resume))
        if resume and not saved:
            say(f"{out} holds no checkpoint to resume from, so a new run begins")
        sources = [train] if valid is None else [train, valid]
        if any(map(_is_folder, sources)):  # reject a text model before scanning the folders for images
            _job_for(_base_of(model, revision, out, saved), sources)
        valid_records = None if valid is None else _records(valid, encoding, "valid")
        files = Files(_records(train, encoding, "train"), valid_records, on_error)
        named = {"train": files.train, "valid": files.valid}
        checksums = {name: record.checksum(records) for name, records in named.items() if records}
        if saved and saved["checksums"] != checksums:
            raise ValueError(f"the run in {out} was trained or validated on other examples, so it cannot be resumed")

        base = _base_of(model, revision, out, saved)
        kind = _job_for(base, sources)
        if saved:
            chosen = record.resumed_settings(out, saved, kind.defaults, changes)
        else:
            chosen = given_settings(kind.defaults, changes)
        with seeded(checks.whole_number("seed", chosen["training"]["seed"], 0, 2**32 - 1)):
            job = _start(kind, base, files, chosen)
        data = job.data(say)
        choose_plan(chosen, len(data.batches(0)), len(data.valid), kind.epochs, group.size)
        plan = TrainingPlan(**chosen["training"])
        optimizer = AdamW(**chosen["optimizer"])
        checks.positive("lr", optimizer.lr)

        is_lora = chosen["model"]["method"] == "lora"
        trained = sum(param.size for param in job.model.trainable().params)
        weights = sum(param.size for param in untied(job.model.params))
        how = f"LoRA of rank {chosen['model']['rank']}" if is_lora else "full fine-tuning"
        say(f"{trained:,} of {weights:,} weights train ({how}), at a learning rate of {optimizer.lr:g}")
        say(f"batches have up to {chosen['data']['batch_size']} examples, and an epoch has {len(data.batches(0)):,}")
        move(job.model)
        if not saved and kind not in (EncoderJob, ImageJob):  # a new head's loss would mean nothing
            with seeded(plan.seed):
                before = Validation(job.model, data.valid, None, plan, group).loss()
            say(f"before training, validation loss {as_text(before or 0.0, 4)}")
        if group.is_rank_zero:
            record.write(out, record.RunRecord(base.origin(), checksums, chosen))
        save = partial(_save_adapter, job) if is_lora else job.save
        run = {"out": out, "save": save, "resume": True, "progress": progress, "comm": comm}
        fit(job.model, optimizer, data.batches, plan, valid=data.valid, metrics=data.metrics, **run)
        if is_lora and not is_quantized(job.model):
            merge_lora(job.model)
        return job.result()
