"""`ImageClassifier`, which labels images with a ViT."""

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
    """Label images with a `ViT`.

    Open one with `ImageClassifier.load`, or train one with `finetune`. See :doc:`/docs/images_and_audio`.

    An image is a file name, a Pillow image, or a uint8 array of shape (height, width) or (height, width, channels).

    Parameters
    ----------
    model : ViT
        A model with a classification head.

    Attributes
    ----------
    model : ViT

    See Also
    --------
    Classifier : The same for text.
    Detector : Find the objects in an image.
    """

    _kind = IMAGE_CLASSIFIER

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._check_head("image")
        self._preprocessor = FixedSizePreprocessor(model)

    def _stage(self, staging: Path, **config: object) -> None:
        self._model.preprocessing = self._preprocessor.config

    def pixels(self, picture: ImageInput) -> Array:
        """Return the model's input for one image, of shape (channels, height, width).

        The image is resized and scaled as ``model.preprocessing`` says. By default, the values range from -1 to 1.
        """
        return self._preprocessor.pixels(picture)

    def _logits(self, resized: Iterable[Array]) -> Array:
        batches = (self._preprocessor.scaled(np.stack(batch)) for batch in in_chunks(resized, IMAGES_PER_BATCH))
        return np.concatenate([np.empty((0, len(self.labels))), *(to_cpu(self._model.predict(x)) for x in batches)])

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
        """Return the probabilities for a list of N images, of shape (N, classes), in the order of `labels`."""
        is_one_array = isinstance(pictures, np.ndarray) and (pictures.ndim < 3 or pictures.shape[2:] in ((3,), (4,)))
        if is_one_array or isinstance(pictures, str | os.PathLike) or not isinstance(pictures, Iterable):
            raise TypeError("pictures must be a list; put a single one in brackets")
        return self._outputs(self._logits(self._preprocessor.resized(as_image(image)) for image in pictures))

    def rank(self, pictures: Iterable[ImageInput], top: int) -> list[list[Prediction]]:
        """Return a list of the `top` most likely labels for each image, best first.

        Each entry is a named tuple ``(label, probability)``.
        """
        top = checks.whole_number("top", top, 1)
        return self._ranked(self.probabilities(pictures), top)

    def classify(self, pictures: Iterable[ImageInput]) -> list[Prediction]:
        """Return the most likely label of each image, as a list of named tuples ``(label, probability)``."""
        return [best for (best,) in self.rank(pictures, 1)]

    def evaluate(self, folder: StrPath, *, on_error: OnError = None, progress: bool = False) -> ClassScore:
        """Measure the loss, accuracy and macro F1 on labelled images.

        Parameters
        ----------
        folder : str or path
            A folder with one subfolder of images for each class. Every subfolder's name must be one of `labels`.
        on_error : callable, optional
            Called with the exception for each image that cannot be read, which is then skipped. By default, it is
            raised.
        progress : bool, default False
            Print progress to standard error.

        Returns
        -------
        named tuple
            It has the mean `loss`, the `accuracy`, the `macro_f1` and the number of examples, `rows`. Accuracy and F1
            range from 0 to 1. F1 is averaged over the labels that occur as a true or a predicted label.
        """
        records = labelled_images(folder)
        class_ids(records, "label", self.labels)  # rejects an unknown class before any image is read
        chunks = in_chunks(self._readable(records, on_error, speaker(progress)), IMAGES_PER_BATCH)
        parts = (zip(*chunk, strict=True) for chunk in chunks)
        return self._score((self._logits(images), class_ids(some, "label", self.labels)) for some, images in parts)
