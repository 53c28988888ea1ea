"""Fine-tuning a ViT on a folder with a folder for each class."""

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
from fastseq.tasks.finetuning.batches import RowBatches, hold_out
from fastseq.tasks.finetuning.jobs import Data, Files, Say, count_of
from fastseq.tasks.finetuning.settings import FOR_PICTURES, choose_batch_size, choose_rate
from fastseq.tasks.vision.classifier import ImageClassifier, labelled, readable
from fastseq.tasks.vision.preparation import Square
from fastseq.training.settings import Settings

SPLITS = {"train", "training", "val", "valid", "validation", "test"}
MOST_HELD_OUT = 500
MOST_ROWS = 16  # in a batch, by default
MOST_KEPT_BYTES = 1 << 30  # of resized pictures. Any others are read again when they are needed.


class PictureJob:
    defaults: ClassVar[Settings] = FOR_PICTURES
    epochs: ClassVar[int] = 3

    def __init__(self, base: hub.ModelFiles, files: Files, settings: Settings) -> None:
        self._files = files
        self._settings = settings
        self._kept: dict[str, Array] = {}
        labels = labels_of(list(map(labelled, files.train)))
        if len(labels) < 2:
            raise ValueError(f"every picture is in the folder {labels[0]!r}, but a classifier needs two at least")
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
        if sorted(self.model.labels or ()) != sorted(labels):  # or else its head knows them, in its own order
            self.model.labels = labels
        self._square = Square(self.model)
        choose_rate(settings, self.model.architecture())

    def _read(self, records: Sequence[Record], say: Say) -> list[Labelled]:
        rows = []
        for row, resized in readable(records, self._square, self._files.on_error, say):
            rows.append(row)
            if len(self._kept) * resized.nbytes < MOST_KEPT_BYTES:
                self._kept[row.place] = resized
        if not rows:
            raise ValueError(f"none of the pictures can be read, such as {records[0].place}")
        return rows

    def _resized(self, row: Labelled) -> Array:
        return self._kept[row.place] if row.place in self._kept else self._square.resized(as_image(row.place))

    def data(self, say: Say) -> Data:
        rows = self._read(self._files.train, say)
        if unseen := set(self.model.labels) - {row.label for row in rows}:
            raise ValueError(f"no picture of the class {min(unseen)!r} can be read; convert them, or remove its folder")
        if self._files.valid is None:
            rows, valid_rows = hold_out(rows, MOST_HELD_OUT, [row.label for row in rows])
            say(f"no validation folder was given, so {count_of(len(valid_rows), 'picture')} will be held out")
        else:
            valid_rows = self._read(self._files.valid, say)
        counts = Counter(row.label for row in rows).most_common()
        say(f"{count_of(len(rows), 'picture')} to train on, in {len(counts):,} classes")
        say(f"{counts[0][0]!r} has the most, {counts[0][1]:,}, and {counts[-1][0]!r} the fewest, {counts[-1][1]:,}")
        choose_batch_size(self._settings, len(rows), MOST_ROWS)
        true = class_ids(valid_rows, self.model.labels)

        def accuracy(model: Any) -> float:
            return class_score(ImageClassifier(model)._log_probabilities(map(self._resized, valid_rows)), true).accuracy

        return Data(self._batches(rows), self._batches(valid_rows)(0), {"accuracy": accuracy})

    def _batches(self, rows: list[Labelled]) -> RowBatches:
        classes = np.array(class_ids(rows, self.model.labels))

        def batch(chosen: list[int]) -> Batch:
            pixels = self._square.scaled(np.stack([self._resized(rows[i]) for i in chosen]))
            return Batch((pixels, classes[chosen]), len(chosen))

        size = self._settings["data"]["batch_size"]
        return RowBatches([1] * len(rows), batch, size, size, self._settings["training"]["seed"])

    def unfreeze_new_parts(self) -> None:
        self.model.output_layer.unfreeze()

    def save(self, folder: Path) -> None:
        self.result().save_pretrained(folder)

    def save_beside_adapter(self, folder: Path) -> None:
        """The base model has the preprocessing."""

    def result(self) -> ImageClassifier:
        return ImageClassifier(self.model)
