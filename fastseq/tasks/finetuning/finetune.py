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
from fastseq.tasks.base import IMAGE_CLASSIFIER, LANGUAGE_MODEL, is_compact, kind_of
from fastseq.tasks.finetuning.choosing import JOBS, choose_job
from fastseq.tasks.finetuning.job import TuningJob
from fastseq.tasks.finetuning.settings import Method, TaskName
from fastseq.tasks.job import Run, run_job
from fastseq.training.settings import Settings, checked_changes
from fastseq.weights.lora import merge_if_possible
from fastseq.weights.moving import Device


def _job_for(
    run: Run,
    model: StrPath,
    sources: Mapping[str, Any],
    changes: Settings,
    device: Device,
    encoding: str,
    on_error: OnError,
) -> TuningJob:
    saved = run.record.settings  # which is empty for a new run
    data, tuning = (saved.get(section, {}) | changes[section] for section in ("data", "model"))
    if device != "cpu" and tuning.get("weights") == "bfloat16":
        advice = "leave out --weights" if run.is_new else "resume on the CPU, or begin a new run without --weights,"
        raise ValueError(f"bfloat16 weights run only on the CPU; {advice} to train on a GPU in float32")
    checkpoint = Checkpoint(model, revision=run.record.base.get("revision"))
    if (kind := kind_of(checkpoint)) not in JOBS:
        raise ValueError(f"{model} is {kind}, which finetune does not train; fit does")
    records = {}
    for name, source in sources.items():
        is_folder = isinstance(source, str | os.PathLike) and source != "" and Path(source).is_dir()
        if is_folder != (kind == IMAGE_CLASSIFIER):
            needed = "a file of examples" if is_folder else "a folder with one subfolder of images per class"
            raise ValueError(f"{model} is {kind}, which learns from {needed}")
        try:
            records[name] = labelled_images(source) if is_folder else list(read_records(source, encoding, name))
        except ValueError as error:
            if kind == LANGUAGE_MODEL and str(source).lower().endswith(".txt"):
                raise ValueError(f"{error}. If it is running text, use `fastseq train lm --init`") from None
            raise
    job, finding = choose_job(kind, checkpoint, records["train"], data)
    return job(run, checkpoint, records, on_error, finding)


def finetune(
    model: StrPath,
    train: Rows,
    out: StrPath,
    *,
    valid: Rows | None = None,
    task: TaskName | None = None,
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
    """Fine-tune a pretrained model on your examples.

    This is the command ``fastseq finetune``. It sees the task from the model and the examples, and says which it is. A
    language model learns answers or preferences, and a T5 answers. A text encoder learns labels, numbers, tags or
    embeddings, a ViT labels, and a Whisper transcripts. :doc:`/docs/finetuning` describes the formats and the settings.

    Parameters
    ----------
    model : str or path
        The model's folder, or its name on the Hugging Face Hub. An adapter is trained further.
    train : str, path or iterable of dict
        The training examples: a JSONL, JSON, CSV, TSV, CoNLL or Parquet file, or dicts with the same keys. For a ViT,
        it is a folder with one subfolder of images for each class. For a Whisper, each example names an audio file.
    out : str or path
        The folder to write. It gets an adapter after LoRA, and a whole model after full fine-tuning.
    valid : str, path or iterable of dict, optional
        The validation examples. By default, some of `train` is held out.
    task : str, optional
        The task, if the examples could mean several. For a language model, it is "chat", "completion", "text" or
        "preference". For a text encoder, it is "classification", "multi-label", "regression", "reranking", "tagging" or
        "embedding".
    method : {"lora", "full"}, optional
        Whether to train `LoRA` layers or all the weights. The default is "full" for a text encoder, and "lora" for
        an adapter and for other models.
    settings : dict of dict, optional
        Changes to the defaults, in the sections "data", "model", "optimizer" and "training" of the ``--config`` file.
        An example is ``{"optimizer": {"lr": 1e-4}}``. A T5's task prefix is ``{"data": {"prefix": ...}}``.
    revision : str, optional
        The branch, tag or commit of a model on the Hugging Face Hub.
    encoding : str, default "utf-8"
        The encoding of the files.
    resume : bool, default False
        Continue the run in `out`, or start one if it has no checkpoint. The limits `max_steps`, `max_epochs`,
        `max_minutes` and `patience` may change, but the data and the other settings may not.
    progress : bool, default True
        Print progress to standard error.
    device : {"cpu", "cuda"}, default "cpu"
        Where the model runs.
    comm : mpi4py communicator, optional
        The processes that train together. See :doc:`/docs/scaling`.
    on_error : callable, optional
        Called with the exception for each image or recording that cannot be read, which is then skipped. By default,
        it is raised.

    Returns
    -------
    TextGenerator, Translator, Classifier, Tagger, Embedder, ImageClassifier or Transcriber
        The model with the weights that did best in validation. LoRA is merged as in `TextGenerator.load`, and not over
        quantised or tied matrices.

    See Also
    --------
    train_lm : Continue training a language model on plain text.
    add_lora : Use LoRA in your own training loop.
    """
    sources = {"train": train} | ({} if valid is None else {"valid": valid})
    changes = checked_changes(settings, data={"task": task}, model={"method": method})
    given: Json = {"model": model, "sources": sources, "changes": changes, "device": device}
    job = partial(_job_for, encoding=encoding, on_error=on_error, **given)
    options: Json = {"resume": resume, "progress": progress, "device": device, "comm": comm}
    tuned = run_job("finetune", job, out, base=model, revision=revision, settings=changes, **options)
    if not is_compact(tuned._model):  # which is merged when the user reads it
        merge_if_possible(tuned.model)
    return tuned
