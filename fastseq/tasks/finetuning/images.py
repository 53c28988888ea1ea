"""Fine-tuning a ViT on a folder of images with one subfolder per class."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from fastseq.backends.contract import Array
from fastseq.data.batches import Batch
from fastseq.data.images import as_image
from fastseq.data.labelled import Labelled, class_ids, labels_of
from fastseq.data.records import Record
from fastseq.io import hub
from fastseq.io.checkpoint import Checkpoint
from fastseq.models.vit import ViT
from fastseq.tasks.classification.classifier import class_score
from fastseq.tasks.finetuning.batches import ExampleBatches, hold_out
from fastseq.tasks.finetuning.jobs import Data, Files, Say, count_of
from fastseq.tasks.finetuning.settings import FOR_IMAGES, choose_batch_size, choose_learning_rate
from fastseq.tasks.vision.classifier import ImageClassifier, labelled, readable
from fastseq.tasks.vision.preprocessing import FixedSizePreprocessor
from fastseq.training.settings import Settings

SPLITS = {"train", "training", "val", "valid", "validation", "test"}
MAX_HELD_OUT = 500
MAX_BATCH_SIZE = 16  # the largest batch size that is chosen automatically
MAX_CACHED_BYTES = 1 << 30  # for resized images. Those that do not fit are read again when they are needed.


class ImageJob:
    defaults: ClassVar[Settings] = FOR_IMAGES
    epochs: ClassVar[int] = 3

    def __init__(self, base: hub.ModelFiles, files: Files, settings: Settings) -> None:
        self._files = files
        self._settings = settings
        self._cache: dict[str, Array] = {}
        labels = labels_of(list(map(labelled, files.train)))
        if len(labels) < 2:
            raise ValueError(f"every image is in the folder {labels[0]!r}, but a classifier needs at least two")
        if {label.lower() for label in labels} <= SPLITS and all(
            x.fields["picture"].count("/") > 1 for x in files.train
        ):
            raise ValueError(
                f"the folders {', '.join(labels)} are not classes; give one as --train, and one as --valid"
            )
        class_ids(list(map(labelled, files.valid or ())), labels)
        self.model: Any = ViT.from_pretrained(
            Checkpoint(base, weights=settings["model"]["weights"]), "image", len(labels)
        )
        if sorted(self.model.labels or ()) != sorted(labels):  # a head with the same labels keeps its own order
            self.model.labels = labels
        self._preprocessor = FixedSizePreprocessor(self.model)
        choose_learning_rate(settings, self.model.architecture())

    def _read(self, records: Sequence[Record], say: Say) -> list[Labelled]:
        examples = []
        for example, resized in readable(records, self._preprocessor, self._files.on_error, say):
            examples.append(example)
            if len(self._cache) * resized.nbytes < MAX_CACHED_BYTES:
                self._cache[example.place] = resized
        if not examples:
            raise ValueError(f"none of the images can be read, such as {records[0].place}")
        return examples

    def _resized(self, example: Labelled) -> Array:
        return (
            self._cache[example.place]
            if example.place in self._cache
            else self._preprocessor.resized(as_image(example.place))
        )

    def data(self, say: Say) -> Data:
        examples = self._read(self._files.train, say)
        if unseen := set(self.model.labels) - {example.label for example in examples}:
            raise ValueError(f"no image of the class {min(unseen)!r} can be read; convert them, or remove its folder")
        if self._files.valid is None:
            examples, valid_examples = hold_out(examples, MAX_HELD_OUT, [example.label for example in examples])
            say(f"no validation folder was given, so {count_of(len(valid_examples), 'image')} will be held out")
        else:
            valid_examples = self._read(self._files.valid, say)
        counts = Counter(example.label for example in examples).most_common()
        say(f"{count_of(len(examples), 'image')} to train on, in {len(counts):,} classes")
        say(f"{counts[0][0]!r} has the most, {counts[0][1]:,}, and {counts[-1][0]!r} the fewest, {counts[-1][1]:,}")
        choose_batch_size(self._settings, len(examples), MAX_BATCH_SIZE)
        true = class_ids(valid_examples, self.model.labels)

        def accuracy(model: Any) -> float:
            return class_score(
                ImageClassifier(model)._log_probabilities(map(self._resized, valid_examples)), true
            ).accuracy

        return Data(self._batches(examples), self._batches(valid_examples)(0), {"accuracy": accuracy})

    def _batches(self, examples: list[Labelled]) -> ExampleBatches:
        classes = np.array(class_ids(examples, self.model.labels))

        def batch(chosen: list[int]) -> Batch:
            pixels = self._preprocessor.scaled(np.stack([self._resized(examples[i]) for i in chosen]))
            return Batch((pixels, classes[chosen]), len(chosen))

        size = self._settings["data"]["batch_size"]
        return ExampleBatches([1] * len(examples), batch, size, size, self._settings["training"]["seed"])

    def save(self, folder: Path) -> None:
        self.result().save_pretrained(folder)

    def save_beside_adapter(self, folder: Path) -> None:
        """Does nothing, because the base model holds the preprocessing config."""

    def result(self) -> ImageClassifier:
        return ImageClassifier(self.model)
