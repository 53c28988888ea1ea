"""Fine-tuning a ViT on a folder of images with one subfolder per class."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from fastseq.backends.contract import Array
from fastseq.data.batches import Batch
from fastseq.data.examples import Example, ExampleMaker
from fastseq.data.images import as_image
from fastseq.data.labelled import (
    Classes,
    label_of,
)
from fastseq.data.records import Record
from fastseq.io.checkpoint import Checkpoint
from fastseq.tasks.finetuning.heads import (
    ClassifierJob,
)
from fastseq.tasks.vision.classifier import ImageClassifier
from fastseq.training.validation import Metrics

SPLITS = {"train", "training", "val", "valid", "validation", "test"}
MAX_CACHED_BYTES = 1 << 30  # for resized images. Those that do not fit are read again when they are needed.


class ImageJob(ClassifierJob):
    data_defaults = {"batch_size": None}
    task: ImageClassifier

    def open(self, checkpoint: Checkpoint) -> ExampleMaker:
        fields = [record.fields for record in self.records["train"]]
        if all(x["label"].lower() in SPLITS and x["picture"].count("/") > 1 for x in fields):
            raise ValueError(f"{fields[0]['label']} is not a class; give one folder as --train, and one as --valid")
        self.task = ImageClassifier(*self.open_head(checkpoint, "image", self.single_labels("label")))
        self._class_of = Classes(self.task.labels).ids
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
        return Batch((pixels, self._classes(examples)), len(examples))

    def _classes(self, examples: Sequence[Example]) -> Array:
        return np.array([self._class_of[example.label] for example in examples])

    def describe(self, examples: Sequence[Example]) -> None:
        counts = Counter(example.label for example in examples)
        if unseen := {label_of(record, "label") for record in self.records["train"]} - set(counts):
            raise ValueError(f"no image of the class {min(unseen)!r} can be read; convert them, or remove its folder")
        self.describe_labels(counts)

    def metrics(self, valid: Sequence[Example]) -> Metrics:
        def accuracy(_: object) -> float:
            return float(np.mean(self.task._logits(map(self._resized, valid)).argmax(axis=1) == self._classes(valid)))

        return {"accuracy": accuracy}
