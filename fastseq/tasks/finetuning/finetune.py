"""`finetune`, which chooses the job for a model."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from fastseq.data.images import labelled_images
from fastseq.data.records import OnError, Rows, read_records
from fastseq.files import StrPath
from fastseq.io.checkpoint import Checkpoint
from fastseq.io.parsing import Json
from fastseq.tasks.base import ENCODER, ENCODER_DECODER, IMAGE_CLASSIFIER, LANGUAGE_MODEL, kind_of
from fastseq.tasks.finetuning.classifiers import EncoderJob, ImageJob
from fastseq.tasks.finetuning.generators import DecoderJob, TextToTextJob
from fastseq.tasks.finetuning.job import TuningJob
from fastseq.tasks.finetuning.settings import Method
from fastseq.tasks.job import Run, run_job
from fastseq.training.settings import checked_changes
from fastseq.weights.lora import merge_if_possible
from fastseq.weights.moving import Device

JOBS = {LANGUAGE_MODEL: DecoderJob, ENCODER_DECODER: TextToTextJob, ENCODER: EncoderJob, IMAGE_CLASSIFIER: ImageJob}


def _job_for(run: Run, model: StrPath, sources: Mapping[str, Any], encoding: str, on_error: OnError) -> TuningJob:
    checkpoint = Checkpoint(model, revision=run.record.base.get("revision"))
    if checkpoint._adapter is not None:
        raise ValueError(f"{model} is an adapter; `fastseq export` makes a model of it that can be fine-tuned again")
    if (kind := kind_of(checkpoint)) not in JOBS:
        raise ValueError(f"{model} is {kind}, which finetune does not train; fit does")
    records = {}
    for name, source in sources.items():
        is_folder = isinstance(source, str | os.PathLike) and source != "" and Path(source).is_dir()
        if is_folder != (kind == IMAGE_CLASSIFIER):
            needed = "a file of examples" if is_folder else "a folder with one subfolder of images per class"
            raise ValueError(f"{model} is {kind}, which learns from {needed}")
        records[name] = labelled_images(source) if is_folder else list(read_records(source, encoding, name))
    return JOBS[kind](run, records, on_error)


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
    sources = {"train": train} | ({} if valid is None else {"valid": valid})
    job = partial(_job_for, model=model, sources=sources, encoding=encoding, on_error=on_error)
    changes = checked_changes(settings, model={"method": method})
    options: Json = {"resume": resume, "progress": progress, "device": device, "comm": comm}
    task = run_job("finetune", job, out, base=model, revision=revision, settings=changes, **options)
    merge_if_possible(task.model)
    return task
