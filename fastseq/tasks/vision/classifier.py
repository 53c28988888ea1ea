import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.data.images import Picture, as_image, labelled_pictures
from fastseq.data.labelled import Labelled, class_ids
from fastseq.data.records import Record
from fastseq.files import StrPath
from fastseq.models.vit import ViT
from fastseq.tasks.classification.classifier import ClassScore, Prediction, class_score, normalized, ranked
from fastseq.tasks.meter import Meter
from fastseq.tasks.opening import open_family
from fastseq.tasks.vision.preparation import Square
from fastseq.training.report import speaker
from fastseq.weights.moving import Device
from fastseq.weights.quantizing import Weights

PICTURES_AT_ONCE = 8
OnError = Callable[[Exception], None] | None  # gets the fault of each file that cannot be read; None raises it


class Example(NamedTuple):
    row: Labelled
    resized: Array


def labelled(record: Record) -> Labelled:
    return Labelled("", record.fields["label"], record.place)


def readable(
    records: Sequence[Record], square: Square, on_error: OnError, say: Callable[[str], None]
) -> Iterator[Example]:
    meter = Meter(len(records), "pictures", say)
    for done, record in enumerate(records):
        meter.at(done)
        try:
            image = as_image(record.place)
        except (OSError, ValueError) as error:
            if on_error is None:
                raise
            on_error(error)
        else:
            yield Example(labelled(record), square.resized(image))


class ImageClassifier:
    """A `ViT` with a head. A picture is a file's name, an image of Pillow's, or uint8 (H, W) or (H, W, channels)."""

    def __init__(self, model: Any) -> None:
        if getattr(model, "head", None) != "image":
            raise ValueError(
                f"this {type(model).__name__} has no head that labels a picture; `fastseq finetune` trains one"
            )
        self.model = model
        self._square = Square(model)

    @classmethod
    def load(
        cls,
        name_or_folder: StrPath,
        device: Device = "cpu",
        *,
        revision: str | None = None,
        weights: Weights | None = None,
    ) -> Self:
        """Opens what `finetune` wrote, or a checkpoint by its folder or Hugging Face name."""
        return cls(open_family(ViT, name_or_folder, device, revision, weights))

    @property
    def labels(self) -> list[str]:
        return self.model.labels or [f"LABEL_{i}" for i in range(self.model.output_layer.params[0].shape[1])]

    def pixels(self, picture: Picture) -> Array:
        """What the model is given for it, (C, H, W)."""
        return self._square.pixels(picture)

    def _log_probabilities(self, resized: Iterable[Array]) -> Array:
        scores = [np.empty((0, len(self.labels)))]
        remaining = iter(resized)
        while batch := list(islice(remaining, PICTURES_AT_ONCE)):
            scores.append(to_cpu(self.model.predict(self._square.scaled(np.stack(batch)))))
        return normalized(np.concatenate(scores))

    def probabilities(self, pictures: Iterable[Picture]) -> Array:
        """-> (N, classes), in the order of `labels`"""
        is_one_array = isinstance(pictures, np.ndarray) and (pictures.ndim < 3 or pictures.shape[2:] in ((3,), (4,)))
        if is_one_array or isinstance(pictures, str | os.PathLike) or not isinstance(pictures, Iterable):
            raise TypeError("pictures must be a list; put a single one in brackets")
        return np.exp(self._log_probabilities(self._square.resized(as_image(picture)) for picture in pictures))

    def rank(self, pictures: Iterable[Picture], top: int) -> list[list[Prediction]]:
        """For each picture, its `top` likeliest labels, best first."""
        top = checks.whole_number("top", top, 1)
        return ranked(self.probabilities(pictures), self.labels, top)

    def classify(self, pictures: Iterable[Picture]) -> list[Prediction]:
        return [best for (best,) in self.rank(pictures, 1)]

    def evaluate(self, folder: StrPath, *, on_error: OnError = None, progress: bool = False) -> ClassScore:
        """On a folder with a folder for each class. With `on_error`, a file that cannot be read is left out."""
        records = labelled_pictures(folder)
        class_ids(list(map(labelled, records)), self.labels)  # which refuses an unknown class before the work
        rows = []

        def resized() -> Iterator[Array]:
            for example in readable(records, self._square, on_error, speaker(progress)):
                rows.append(example.row)
                yield example.resized

        log_probs = self._log_probabilities(resized())
        if not rows:
            raise ValueError(f"no picture in {folder} can be read")
        return class_score(log_probs, class_ids(rows, self.labels))

    def save_pretrained(self, folder: StrPath) -> None:
        """Writes a folder that `load` and `transformers` open."""
        self.model.preprocessing = self._square.config
        self.model.save_pretrained(folder)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model})"
