import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.data.batches import in_chunks
from fastseq.data.images import ImageInput, as_image, labelled_images
from fastseq.data.labelled import class_ids
from fastseq.data.records import OnError, Record
from fastseq.files import StrPath
from fastseq.tasks.base import IMAGE_CLASSIFIER
from fastseq.tasks.classification.classifier import ClassScore, LabellingTask, Prediction
from fastseq.tasks.meter import Meter
from fastseq.tasks.vision.preprocessing import FixedSizePreprocessor
from fastseq.training.report import speaker

IMAGES_PER_BATCH = 8


class ImageClassifier(LabellingTask):
    """A `ViT` with a head. An image is a file name, a Pillow image, or uint8 (H, W) or (H, W, channels)."""

    _kind = IMAGE_CLASSIFIER

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._check_head("image")
        self._preprocessor = FixedSizePreprocessor(model)

    def _stage(self, staging: Path, **config: object) -> None:
        self.model.preprocessing = self._preprocessor.config

    def pixels(self, picture: ImageInput) -> Array:
        """Returns the model's input (C, H, W) for an image."""
        return self._preprocessor.pixels(picture)

    def _logits(self, resized: Iterable[Array]) -> Array:
        batches = (self._preprocessor.scaled(np.stack(batch)) for batch in in_chunks(resized, IMAGES_PER_BATCH))
        return np.concatenate([np.empty((0, len(self.labels))), *(to_cpu(self.model.predict(x)) for x in batches)])

    def _readable(
        self, records: Sequence[Record], on_error: OnError, say: Callable[[str], None]
    ) -> Iterator[tuple[Record, Array]]:
        """Yields each record whose image can be read, with that image resized."""
        meter = Meter(len(records), "images", say)
        for done, record in enumerate(records):
            meter.at(done)
            try:
                image = as_image(record.place)
            except (OSError, ValueError) as error:
                if on_error is None:
                    raise
                on_error(error)
            else:
                yield record, self._preprocessor.resized(image)

    def probabilities(self, pictures: Iterable[ImageInput]) -> Array:
        """Returns the probabilities (N, classes), with the classes in the order of `labels`."""
        is_one_array = isinstance(pictures, np.ndarray) and (pictures.ndim < 3 or pictures.shape[2:] in ((3,), (4,)))
        if is_one_array or isinstance(pictures, str | os.PathLike) or not isinstance(pictures, Iterable):
            raise TypeError("pictures must be a list; put a single one in brackets")
        return self._outputs(self._logits(self._preprocessor.resized(as_image(image)) for image in pictures))

    def rank(self, pictures: Iterable[ImageInput], top: int) -> list[list[Prediction]]:
        """Returns the `top` most likely labels of each image, best first."""
        top = checks.whole_number("top", top, 1)
        return self._ranked(self.probabilities(pictures), top)

    def classify(self, pictures: Iterable[ImageInput]) -> list[Prediction]:
        return [best for (best,) in self.rank(pictures, 1)]

    def evaluate(self, folder: StrPath, *, on_error: OnError = None, progress: bool = False) -> ClassScore:
        """Evaluates on a folder with one subfolder per class. With `on_error`, unreadable files are skipped."""
        records = labelled_images(folder)
        class_ids(records, "label", self.labels)  # rejects an unknown class before any image is read
        chunks = in_chunks(self._readable(records, on_error, speaker(progress)), IMAGES_PER_BATCH)
        parts = (zip(*chunk, strict=True) for chunk in chunks)
        return self._score((self._logits(images), class_ids(some, "label", self.labels)) for some, images in parts)
