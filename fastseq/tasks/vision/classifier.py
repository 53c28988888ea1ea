import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.data.images import ImageInput, as_image, labelled_images
from fastseq.data.labelled import Labelled, class_ids
from fastseq.data.records import Record
from fastseq.files import StrPath
from fastseq.models.vit import ViT
from fastseq.tasks.classification.classifier import ClassScore, Prediction, class_score, log_softmax, ranked
from fastseq.tasks.meter import Meter
from fastseq.tasks.model_kinds import open_family
from fastseq.tasks.vision.preprocessing import FixedSizePreprocessor
from fastseq.training.report import speaker
from fastseq.weights.moving import Device
from fastseq.weights.quantizing import Weights

IMAGES_PER_BATCH = 8
OnError = Callable[[Exception], None] | None  # called with the error of each unreadable file; None raises it


class Example(NamedTuple):
    item: Labelled
    resized: Array


def labelled(record: Record) -> Labelled:
    return Labelled("", record.fields["label"], record.place)


def readable(
    records: Sequence[Record], preprocessor: FixedSizePreprocessor, on_error: OnError, say: Callable[[str], None]
) -> Iterator[Example]:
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
            yield Example(labelled(record), preprocessor.resized(image))


class ImageClassifier:
    """A `ViT` with a head. An image is a file name, a Pillow image, or uint8 (H, W) or (H, W, channels)."""

    def __init__(self, model: Any) -> None:
        if getattr(model, "head", None) != "image":
            raise ValueError(
                f"this {type(model).__name__} has no image classification head; `fastseq finetune` trains one"
            )
        self.model = model
        self._preprocessor = FixedSizePreprocessor(model)

    @classmethod
    def load(
        cls,
        name_or_folder: StrPath,
        device: Device = "cpu",
        *,
        revision: str | None = None,
        weights: Weights | None = None,
    ) -> Self:
        """Loads a folder that `finetune` wrote, or a checkpoint by its folder or Hugging Face name."""
        return cls(open_family(ViT, name_or_folder, device, revision, weights))

    @property
    def labels(self) -> list[str]:
        return self.model.labels or [f"LABEL_{i}" for i in range(self.model.output_layer.params[0].shape[1])]

    def pixels(self, picture: ImageInput) -> Array:
        """Returns the model's input (C, H, W) for an image."""
        return self._preprocessor.pixels(picture)

    def _log_probabilities(self, resized: Iterable[Array]) -> Array:
        logits = [np.empty((0, len(self.labels)))]
        remaining = iter(resized)
        while batch := list(islice(remaining, IMAGES_PER_BATCH)):
            logits.append(to_cpu(self.model.predict(self._preprocessor.scaled(np.stack(batch)))))
        return log_softmax(np.concatenate(logits))

    def probabilities(self, pictures: Iterable[ImageInput]) -> Array:
        """Returns the probabilities (N, classes), with the classes in the order of `labels`."""
        is_one_array = isinstance(pictures, np.ndarray) and (pictures.ndim < 3 or pictures.shape[2:] in ((3,), (4,)))
        if is_one_array or isinstance(pictures, str | os.PathLike) or not isinstance(pictures, Iterable):
            raise TypeError("pictures must be a list; put a single one in brackets")
        return np.exp(self._log_probabilities(self._preprocessor.resized(as_image(picture)) for picture in pictures))

    def rank(self, pictures: Iterable[ImageInput], top: int) -> list[list[Prediction]]:
        """Returns the `top` most likely labels of each image, best first."""
        top = checks.whole_number("top", top, 1)
        return ranked(self.probabilities(pictures), self.labels, top)

    def classify(self, pictures: Iterable[ImageInput]) -> list[Prediction]:
        return [best for (best,) in self.rank(pictures, 1)]

    def evaluate(self, folder: StrPath, *, on_error: OnError = None, progress: bool = False) -> ClassScore:
        """Evaluates on a folder with one subfolder per class. With `on_error`, unreadable files are skipped."""
        records = labelled_images(folder)
        class_ids(list(map(labelled, records)), self.labels)  # rejects an unknown class before any image is read
        items = []

        def resized() -> Iterator[Array]:
            for example in readable(records, self._preprocessor, on_error, speaker(progress)):
                items.append(example.item)
                yield example.resized

        log_probs = self._log_probabilities(resized())
        if not items:
            raise ValueError(f"no image in {folder} can be read")
        return class_score(log_probs, class_ids(items, self.labels))

    def save_pretrained(self, folder: StrPath) -> None:
        """Writes a folder that `load` and `transformers` open."""
        self.model.preprocessing = self._preprocessor.config
        self.model.save_pretrained(folder)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model})"
