import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from fastseq import checks
from fastseq.data.images import labelled_pictures
from fastseq.data.records import Record, Rows, read_records
from fastseq.files import StrPath
from fastseq.io import hub
from fastseq.io.adapters import Adapter, save_adapter
from fastseq.layers.residual import BlockChain
from fastseq.models.vit import ViT
from fastseq.optim.optimizers import AdamW
from fastseq.optim.ties import untied
from fastseq.tasks.finetuning import record
from fastseq.tasks.finetuning.decoders import DecoderJob
from fastseq.tasks.finetuning.encoders import EncoderJob
from fastseq.tasks.finetuning.jobs import Files, Job
from fastseq.tasks.finetuning.pictures import PictureJob
from fastseq.tasks.finetuning.settings import Method, choose_plan, given_settings
from fastseq.tasks.finetuning.text_to_text import TextToTextJob
from fastseq.tasks.opening import family_of, is_encoder, is_text_to_text, reads_text
from fastseq.tasks.vision.classifier import OnError
from fastseq.training.folder import seeded
from fastseq.training.loop import fit
from fastseq.training.plan import TrainingPlan
from fastseq.training.report import as_text, speaker
from fastseq.training.run_start import own_folder
from fastseq.training.settings import Settings
from fastseq.training.team import working_together
from fastseq.training.validation import Validation
from fastseq.weights.lora import add_lora, merge_lora
from fastseq.weights.moving import Device
from fastseq.weights.quantizing import is_quantized


def _base_of(model: StrPath, revision: str | None, out: Path, saved: Mapping[str, Any]) -> hub.ModelFiles:
    """A resumed run takes the commit that it began from."""
    base = hub.ModelFiles(model, revision)
    if saved and base.origin().name != saved["base"].get("name"):
        raise ValueError(f"the run in {out} started from {saved['base'].get('name')}, not from {model}")
    if saved and revision is None:
        base = hub.ModelFiles(model, saved["base"].get("revision"))
    if Adapter.in_place_of_model(base) is not None:
        raise ValueError(f"{model} is an adapter; `fastseq export` makes a model of it that can be fine-tuned again")
    return base


def _is_folder(rows: Rows | None) -> bool:
    return isinstance(rows, str | os.PathLike) and rows != "" and Path(rows).is_dir()


def _records(rows: Any, encoding: str, name: str) -> list[Record]:
    return labelled_pictures(rows) if _is_folder(rows) else read_records(rows, encoding, name)


def _job_for(base: hub.ModelFiles, sources: list[Rows]) -> type[Job]:
    if family_of(base) is ViT:
        if not all(map(_is_folder, sources)):
            raise ValueError(
                f"{base.name} is a ViT, which learns from a folder with a folder of pictures for each class"
            )
        return PictureJob
    if not reads_text(base):
        raise ValueError(f"{base.name} is a {family_of(base).__name__}, which finetune does not train; fit does")
    if any(map(_is_folder, sources)):
        raise ValueError(f"{base.name} reads text, so it learns from a file of rows; a folder of pictures needs a ViT")
    return EncoderJob if is_encoder(base) else TextToTextJob if is_text_to_text(base) else DecoderJob


def _start(kind: type[Job], base: hub.ModelFiles, files: Files, settings: Settings) -> Job:
    job = kind(base, files, settings)
    options = settings["model"]
    for layer in job.model.named_layers().values():
        if isinstance(layer, BlockChain):
            layer.recompute = checks.flag("recompute", options["recompute"])
    if options["method"] == "lora":
        add_lora(job.model, options["rank"], options["alpha"], options["dropout"])
        job.unfreeze_new_parts()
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
    """Trains a pretrained model on a file of rows, or on dicts -> a `TextGenerator`, `Classifier` or `Translator`

    `out` becomes an adapter's folder for the method "lora", and a checkpoint's for "full". Without `valid`, some rows
    are held out. `settings` has the sections of the TOML file, and `comm` is that of `fit`.

    A ViT takes a folder with a folder for each class, and gives an `ImageClassifier`. A picture that cannot be read is
    an error, unless `on_error` is there to be given it.
    """
    out = Path(out)
    with working_together(comm) as team, own_folder(out, team):
        say = speaker(progress and team.leads)
        move = team.mover(device)
        changes = {} if settings is None else settings
        if not isinstance(changes, Mapping) or not all(isinstance(section, Mapping) for section in changes.values()):
            raise TypeError("settings must be a dict of sections, each of which is a dict")
        if method is not None:
            changes = {**changes, "model": {**changes.get("model", {}), "method": method}}
        saved = team.from_leader(partial(record.saved_run, out, resume))
        if resume and not saved:
            say(f"{out} holds no checkpoint to resume from, so a new run begins")
        sources = [train] if valid is None else [train, valid]
        if any(map(_is_folder, sources)):  # a model that takes none is told so before they are searched
            _job_for(_base_of(model, revision, out, saved), sources)
        valid_records = None if valid is None else _records(valid, encoding, "valid")
        files = Files(_records(train, encoding, "train"), valid_records, on_error)
        named = {"train": files.train, "valid": files.valid}
        checksums = {name: record.checksum(rows) for name, rows in named.items() if rows}
        if saved and saved["checksums"] != checksums:
            raise ValueError(f"the run in {out} was trained or validated on other rows, so these cannot resume it")

        base = _base_of(model, revision, out, saved)
        kind = _job_for(base, sources)
        if saved:
            chosen = record.resumed_settings(out, saved, kind.defaults, changes)
        else:
            chosen = given_settings(kind.defaults, changes)
        with seeded(checks.whole_number("seed", chosen["training"]["seed"], 0, 2**32 - 1)):
            job = _start(kind, base, files, chosen)
        data = job.data(say)
        choose_plan(chosen, len(data.batches(0)), len(data.valid), kind.epochs, team.size)
        plan = TrainingPlan(**chosen["training"])
        optimizer = AdamW(**chosen["optimizer"])
        checks.positive("lr", optimizer.lr)

        is_lora = chosen["model"]["method"] == "lora"
        trained = sum(param.size for param in job.model.trainable().params)
        weights = sum(param.size for param in untied(job.model.params))
        how = f"LoRA of rank {chosen['model']['rank']}" if is_lora else "full fine-tuning"
        say(f"{trained:,} of {weights:,} weights train ({how}), at a rate of {optimizer.lr:g}")
        say(f"batches have up to {chosen['data']['batch_size']} rows, and an epoch has {len(data.batches(0)):,}")
        move(job.model)
        if not saved and kind not in (EncoderJob, PictureJob):  # a new head knows nothing
            with seeded(plan.seed):
                before = Validation(job.model, data.valid, None, plan, team).loss()
            say(f"before training, validation loss {as_text(before or 0.0, 4)}")
        if team.leads:
            record.write(out, record.RunRecord(base.origin(), checksums, chosen))
        save = partial(_save_adapter, job) if is_lora else job.save
        run = {"out": out, "save": save, "resume": True, "progress": progress, "comm": comm}
        fit(job.model, optimizer, data.batches, plan, valid=data.valid, metrics=data.metrics, **run)
        if is_lora and not is_quantized(job.model):
            merge_lora(job.model)
        return job.result()
