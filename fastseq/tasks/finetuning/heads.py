"""What the jobs that train a head share: opening the head, and describing its labels."""

from collections import Counter
from typing import Any

from fastseq.data.examples import Example, ExampleMaker
from fastseq.data.labelled import (
    Classes,
    class_ids,
    label_of,
    sorted_labels,
)
from fastseq.data.lines import printable
from fastseq.io import layout
from fastseq.io.checkpoint import Checkpoint
from fastseq.io.source import source_of
from fastseq.models.bases.encoder import EncoderModel
from fastseq.models.bases.heads import REGRESSION, has_sequence_head, labels_in, problem_type_of, set_problem_type
from fastseq.tasks.base import open_parts
from fastseq.tasks.encoding import class_names
from fastseq.tasks.finetuning.job import TuningJob

MAX_LABELS = 100_000
ENCODER_DATA: dict[str, object] = {"max_length": None, "batch_size": None, "batch_tokens": 2048}
ENCODER_DATA |= {"text_column": None, "label_column": None}


class ClassifierJob(TuningJob, ExampleMaker):
    """The base of the classifiers' jobs, each of which is also its own `ExampleMaker`."""

    unit = "examples"

    def open_head(self, checkpoint: Checkpoint, head: str, labels: list[str], problem: str | None = None) -> list[Any]:
        """Returns the model and any tokenizer. A head with the same labels keeps its own order."""
        if checkpoint._adapter is not None:
            return _with_own_head(checkpoint, head, labels, problem)
        parts = open_parts(checkpoint, head, len(labels))
        if sorted(parts[0].labels or ()) != sorted(labels):
            parts[0].labels = labels
        if problem is not None:
            set_problem_type(parts[0], problem, is_own=True)
            source_of(parts[0]).pooling.get(layout.PROMPTS, {}).pop("activation_fn", None)  # a reranker's
        return parts

    def single_labels(self, column: str) -> list[str]:
        labels = sorted_labels(label_of(record, column) for record in self.records["train"])
        if len(labels) < 2:
            raise ValueError(f"every example has the label {labels[0]!r}, but a classifier needs at least two")
        class_ids(self.records.get("valid", ()), column, labels)  # which refuses any other label
        return limited(labels, column)

    def describe_labels(self, counts: Counter[str], noun: str = "labels") -> None:
        ranked = counts.most_common()
        (commonest, most), (rarest, fewest) = ranked[0], ranked[-1]
        self.run.say(
            f"of {len(counts):,} {noun}, {commonest!r} has the most, {most:,}, and {rarest!r} the fewest, {fewest:,}"
        )
        folded = Counter(label.casefold() for label in counts)
        if alike := [label for label in counts if folded[label.casefold()] > 1]:
            self.run.say(f"{noun} that differ only in case count as different: {printable(repr(alike[:6]))}")


def limited(labels: list[str], column: str, most: int = MAX_LABELS) -> list[str]:
    if len(labels) > min(most, MAX_LABELS):
        raise ValueError(
            f"the column {column!r} has {len(labels):,} different values; is it the label? See also --task"
        )
    return labels


def _with_own_head(checkpoint: Checkpoint, head: str, labels: list[str], problem: str | None) -> list[Any]:
    """An adapter keeps its head, so the examples may have only some of its labels, but no others."""
    parts = open_parts(checkpoint)
    model = parts[0]
    name = checkpoint._files.name
    advice = "for another head, export it, and fine-tune the export"
    if model.head != head or problem_type_of(model) != problem:
        raise ValueError(f"the adapter {name} has a head for another task; {advice}")
    known = Classes(class_names(model))
    if problem != REGRESSION and (others := [label for label in labels if label not in known.ids]):
        raise ValueError(f"the adapter {name} does not have the label {others[0]!r}; {advice}")
    return parts


class EncoderJob(ClassifierJob):
    """The defaults of every job on a text encoder."""

    data_defaults = ENCODER_DATA
    method = "full"
    epochs = 6
    log_every = 50
    max_held_out = 1000
    max_batch_size = 32

    def length(self, example: Example) -> int:
        return len(example.ids)


def own_labels(checkpoint: Checkpoint, count: int, problem: str | None) -> list[str] | None:
    """Returns the names of the checkpoint's outputs, if its head is for the same problem."""
    return labels_in(checkpoint, count) if checkpoint.config.get("problem_type") == problem else None


def has_new_head(model: EncoderModel, checkpoint: Checkpoint) -> bool:
    return checkpoint._adapter is None and not hasattr(model.output_layer, "_is_loaded")


def is_reranker(checkpoint: Checkpoint) -> bool:
    """Whether it has a head with one logit, which is not for regression."""
    if (adapter := checkpoint._adapter) is not None:
        return adapter.n_classes == 1 and adapter.facts.get("problem_type") != REGRESSION
    config = checkpoint.config
    has_one_logit = has_sequence_head(checkpoint) and len(config.get("id2label") or ()) == 1
    return has_one_logit and config.get("problem_type") != REGRESSION
