"""Fine-tuning an encoder on labelled texts, or a ViT on a folder of images with one subfolder per class."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fastseq.backends.contract import Array
from fastseq.data.batches import Batch, Ragged
from fastseq.data.examples import Example, ExampleMaker, padded
from fastseq.data.images import as_image
from fastseq.data.labelled import Columns, choose_columns, class_ids, label_of, sorted_labels
from fastseq.data.lines import printable
from fastseq.data.records import Record
from fastseq.io.checkpoint import Checkpoint
from fastseq.tasks.base import open_parts
from fastseq.tasks.classification.classifier import Classifier, encode_sequences, sequence_logits
from fastseq.tasks.finetuning.job import TuningJob
from fastseq.tasks.vision.classifier import ImageClassifier
from fastseq.training.validation import Metrics

MAX_LABELS = 100_000
SPLITS = {"train", "training", "val", "valid", "validation", "test"}
MAX_CACHED_BYTES = 1 << 30  # for resized images. Those that do not fit are read again when they are needed.


class ClassifierJob(TuningJob, ExampleMaker):
    """The base of the classifiers' jobs, each of which is also its own `ExampleMaker`."""

    def open_classifier(self, checkpoint: Checkpoint, head: str, label_column: str) -> list[Any]:
        labels = sorted_labels(label_of(record, label_column) for record in self.records["train"])
        if len(labels) < 2:
            raise ValueError(f"every example has the label {labels[0]!r}, but a classifier needs at least two")
        is_unique = len(labels) == len(self.records["train"]) and len(self.records) == 1 and head == "sequence"
        if len(labels) > MAX_LABELS or is_unique:
            raise ValueError(f"the column {label_column!r} has {len(labels):,} different values; is it the label?")
        class_ids(self.records.get("valid", ()), label_column, labels)  # which refuses any other label
        parts = open_parts(checkpoint, head, len(labels))
        if sorted(parts[0].labels or ()) != sorted(labels):  # a head with the same labels keeps its own order
            parts[0].labels = labels
        self.class_of = {label: i for i, label in enumerate(parts[0].labels)}
        return parts

    def classes(self, examples: Sequence[Example]) -> Array:
        return np.array([self.class_of[example.label] for example in examples])

    def logits(self, examples: Sequence[Example]) -> Array:
        raise NotImplementedError

    def describe(self, examples: Sequence[Example]) -> None:
        counts = Counter(example.label for example in examples)
        if unseen := set(self.class_of) - set(counts):
            raise ValueError(f"no image of the class {min(unseen)!r} can be read; convert them, or remove its folder")
        (commonest, most), *_, (rarest, fewest) = counts.most_common()
        self.run.say(
            f"of {len(counts):,} labels, {commonest!r} has the most, {most:,}, and {rarest!r} the fewest, {fewest:,}"
        )
        folded = Counter(label.casefold() for label in counts)
        if alike := [label for label in counts if folded[label.casefold()] > 1]:
            self.run.say(f"labels that differ only in case count as different: {printable(repr(alike[:6]))}")

    def metrics(self, valid: Sequence[Example]) -> Metrics:
        return {"accuracy": lambda _: float(np.mean(self.logits(valid).argmax(axis=1) == self.classes(valid)))}


class EncoderJob(ClassifierJob):
    data_defaults = {"max_length": None, "batch_size": None, "batch_tokens": 2048}
    data_defaults |= {"text_column": None, "label_column": None}
    method = "full"
    epochs = 6
    log_every = 50
    max_held_out = 1000
    max_batch_size = 32

    def open(self, checkpoint: Checkpoint) -> ExampleMaker:
        first = self.records["train"][0]
        if (first.peek("messages") or first.peek("completion")) and self.data.label_column is None:
            raise ValueError(f"{checkpoint.name} is an encoder, which learns labels; chats need a language model")
        self.columns: Columns = choose_columns(first, self.data.text_column, self.data.label_column)
        self.data.text_column, self.data.label_column = self.columns
        self.task = classifier = Classifier(*self.open_classifier(checkpoint, "sequence", self.columns.label))
        classifier.max_length = self.max_length = self.choose_max_length(classifier.max_length)
        return self

    def groups(self, records: Iterable[Record]) -> list[list[Example]]:
        records = list(records)
        texts = [self.columns.text_of(record) for record in records]
        sequences = encode_sequences(self.task.tokenizer, texts, self.max_length, [x.place for x in records])
        labels = [label_of(record, self.columns.label) for record in records]
        return [[Example.of(sequences[i], [], record.place, labels[i])] for i, record in enumerate(records)]

    def describe(self, examples: Sequence[Example]) -> None:
        super().describe(examples)
        self.preview(examples[0])

    def length(self, example: Example) -> int:
        return len(example.ids)

    def batch(self, examples: Sequence[Example]) -> Batch:
        ids = padded([example.ids for example in examples], -1)
        return Batch((ids, self.classes(examples), ids >= 0), len(examples))

    def logits(self, examples: Sequence[Example]) -> Array:
        return sequence_logits(self.task._model, Ragged("examples", (x.ids.tolist() for x in examples)))


class ImageJob(ClassifierJob):
    data_defaults = {"batch_size": None}
    task: ImageClassifier

    def open(self, checkpoint: Checkpoint) -> ExampleMaker:
        fields = [record.fields for record in self.records["train"]]
        if all(x["label"].lower() in SPLITS and x["picture"].count("/") > 1 for x in fields):
            raise ValueError(f"{fields[0]['label']} is not a class; give one folder as --train, and one as --valid")
        self.task = ImageClassifier(*self.open_classifier(checkpoint, "image", "label"))
        self._cache: dict[str, Array] = {}
        return self

    def groups(self, records: Iterable[Record]) -> list[list[Example]]:
        """An image's `ids` are a hash of its pixels, by which duplicates are found."""
        groups = []
        for record, resized in self.task._readable(list(records), self.on_error, self.run.say):
            digest = np.frombuffer(hashlib.sha256(resized.tobytes()).digest(), np.int32)
            groups.append([Example.of(digest.tolist(), [], record.place, label_of(record, "label"))])
            if len(self._cache) * resized.nbytes < MAX_CACHED_BYTES:
                self._cache[record.place] = resized
        return groups

    def _resized(self, example: Example) -> Array:
        cached = self._cache.get(example.place)
        return self.task._preprocessor.resized(as_image(example.place)) if cached is None else cached

    def length(self, example: Example) -> int:
        return 0  # so that only `batch_size` ends a batch

    def batch(self, examples: Sequence[Example]) -> Batch:
        pixels = self.task._preprocessor.scaled(np.stack(list(map(self._resized, examples))))
        return Batch((pixels, self.classes(examples)), len(examples))

    def logits(self, examples: Sequence[Example]) -> Array:
        return self.task._logits(map(self._resized, examples))
