"""Sees the task from a model's kind and its examples, and returns the job for it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fastseq import checks
from fastseq.data.chat_formats import CHAT_KEYS, alpaca_answer_key
from fastseq.data.completions import form_of
from fastseq.data.examples import CHOSEN
from fastseq.data.labelled import ID_NAME, LABEL_NAMES, Columns, choose_columns, has_fraction, is_number, values_of
from fastseq.data.records import Record
from fastseq.data.similar_texts import NEGATIVE_NAME, AnchorColumns, anchor_columns, embedding_columns
from fastseq.data.tags import find_tag_columns, tag_columns
from fastseq.io.checkpoint import Checkpoint
from fastseq.models.bases.heads import REGRESSION
from fastseq.tasks.base import ENCODER, ENCODER_DECODER, IMAGE_CLASSIFIER, LANGUAGE_MODEL, SPEECH
from fastseq.tasks.finetuning.classifiers import MultiLabelJob, RegressionJob, RerankingJob, TextClassifierJob
from fastseq.tasks.finetuning.embedders import EmbedderJob, LabelledEmbedderJob
from fastseq.tasks.finetuning.generators import DecoderJob, TextToTextJob
from fastseq.tasks.finetuning.heads import is_reranker
from fastseq.tasks.finetuning.images import ImageJob
from fastseq.tasks.finetuning.job import TuningJob
from fastseq.tasks.finetuning.preferences import PreferenceJob
from fastseq.tasks.finetuning.settings import TASK_NAMES
from fastseq.tasks.finetuning.speech import SpeechJob
from fastseq.tasks.finetuning.taggers import TaggerJob

JOBS: dict[str, dict[str, type[TuningJob]]] = {  # by the kind of model, and then by task
    LANGUAGE_MODEL: {"chat": DecoderJob, "completion": DecoderJob, "text": DecoderJob, "preference": PreferenceJob},
    ENCODER_DECODER: {"completion": TextToTextJob},
    IMAGE_CLASSIFIER: {"classification": ImageJob},
    SPEECH: {"transcription": SpeechJob},
    ENCODER: {
        "classification": TextClassifierJob,
        "multi-label": MultiLabelJob,
        "regression": RegressionJob,
        "reranking": RerankingJob,
        "tagging": TaggerJob,
        "embedding": EmbedderJob,
    },
}

EXAMPLES = {  # for the kinds of model that have one task
    ENCODER_DECODER: "'prompt' and 'completion'",
    IMAGE_CLASSIFIER: "a folder for each class",
    SPEECH: "audio files and their transcripts",
}


class Finding(NamedTuple):
    task: str
    evidence: str
    job: type[TuningJob] | None = None  # unless it is the task's usual one


def _listed(names: Sequence[str | None]) -> str:
    return " and ".join(repr(name) for name in names if name)


def _for_language_model(first: Record, data: Mapping[str, Any]) -> Finding:
    wanted = data.get("task")
    task, keys = form_of(first, "chat" if data.get("chat") and wanted != "text" else wanted)
    if wanted not in (None, task):
        raise first.fault(f"the task is {wanted!r}, but this example is for the task {task!r}")
    if task == "text" and wanted is None and (first.first_of(CHAT_KEYS) or alpaca_answer_key(first)):
        return Finding(task, "'text'; to learn only the answers in their other columns, give --task chat")
    if task == "preference":
        is_joined = all(isinstance(first.peek(key), str) for key in ("prompt", "chosen")) and not data.get("chat")
        how = "; each follows its prompt as plain text, and --chat would use the chat template" if is_joined else ""
        return Finding(task, f"chosen and rejected answers{how}")
    return Finding(task, _listed(keys))


def _for_labels(records: Sequence[Record], columns: Columns, checkpoint: Checkpoint) -> tuple[str, str]:
    """Returns the task, and what the labels are."""
    label = columns.label
    if any(has_fraction(record, label) for record in records):
        task, found = "regression", "numbers"
    elif any(record.holds_list(label) for record in records):
        return "multi-label", "lists"
    elif all(is_number(record, label) for record in records):
        facts = checkpoint._adapter.facts if checkpoint._adapter else checkpoint.config
        if facts.get("problem_type") == REGRESSION:
            return "regression", "numbers"
        task, found = "classification", "integers, which --task regression would read as quantities,"
    else:
        return "classification", "labels"
    may_rerank = columns.pair and is_reranker(checkpoint)
    if may_rerank and all(0 <= value <= 1 for record in records for value in values_of(record, label)):
        return "reranking", "numbers from 0 to 1, for a model with one logit,"
    return task, found


def _for_encoder(records: Sequence[Record], data: Mapping[str, Any], checkpoint: Checkpoint) -> Finding:
    first = records[0]
    task = data.get("task")
    text, label, pair = (data.get(f"{name}_column") for name in ("text", "label", "pair"))
    if task is None and label is None:
        is_labelled = first.first_of((*LABEL_NAMES, "score")) is not None
        is_chat = first.first_of((*CHAT_KEYS, *CHOSEN)) or alpaca_answer_key(first)
        if first.first_of(("messages", "completion")) or (is_chat and not is_labelled):
            raise ValueError(f"{checkpoint.name} is an encoder, which learns labels; chats need a language model")
        anchors = anchor_columns(first, text, pair)
        if anchors and (text or pair):  # then any other column may be the label of a pair
            others = (str(name) for name in first.fields if name not in anchors)
            is_labelled |= any(not (ID_NAME.fullmatch(name) or NEGATIVE_NAME.fullmatch(name)) for name in others)
        if anchors and not is_labelled and anchors.positive.lower() != "answer":  # which may as well be a label
            task = "embedding"
    if task == "tagging" or (task is None and find_tag_columns(first, text, label)):
        words, tags = tag_columns(first, text, label)
        return Finding("tagging", f"words in {words!r}, and their tags in {tags!r}")
    if task == "embedding":
        found = embedding_columns(first, text, label, pair)
        if isinstance(found, AnchorColumns):
            return Finding(task, f"anchors in {found.anchor!r}, and texts like them in {found.positive!r}")
        return Finding(task, f"texts in {found.text!r}, and labels in {found.label!r}", LabelledEmbedderJob)
    columns = choose_columns(first, text, label, pair=pair)
    task, labels = (task, "labels") if task else _for_labels(records, columns, checkpoint)
    texts = f"{'pairs' if columns.pair else 'texts'} in {_listed([columns.text, columns.pair])}"
    other = "; --task embedding would learn to search for those" if columns.label.lower() == "answer" else ""
    return Finding(task, f"{texts}, and {labels} in {columns.label!r}{other}")


def choose_job(
    kind: str, checkpoint: Checkpoint, records: Sequence[Record], data: Mapping[str, Any]
) -> tuple[type[TuningJob], str]:
    """Returns the job, and a sentence that says why. `data` has the [data] settings that the user or the run gives."""
    jobs = JOBS[kind]
    if data.get("task") is not None and checks.choice("task", data["task"], TASK_NAMES) not in jobs:
        raise ValueError(f"{checkpoint.name} is {kind}, whose tasks are {', '.join(jobs)}, and not {data['task']}")
    if kind == LANGUAGE_MODEL:
        finding = _for_language_model(records[0], data)
    elif kind == ENCODER:
        finding = _for_encoder(records, data, checkpoint)
        if data.get("task") is None and finding.task != "reranking" and is_reranker(checkpoint):
            raise ValueError(
                f"{checkpoint.name} is a reranker, which learns from pairs with labels from 0 to 1, but the examples "
                f"have {finding.evidence}; to replace its head, give --task {finding.task}"
            )
    else:
        (task,) = jobs
        finding = Finding(task, EXAMPLES[kind])
    return finding.job or jobs[finding.task], f"the task is {finding.task}: the examples have {finding.evidence}"
