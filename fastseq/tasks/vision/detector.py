import colorsys
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.data.images import ImageInput, as_image
from fastseq.extras import require
from fastseq.files import StrPath
from fastseq.models.detr.model import DETR
from fastseq.tasks.classification.classifier import log_softmax
from fastseq.tasks.model_kinds import open_family
from fastseq.tasks.vision.preprocessing import AspectRatioPreprocessor
from fastseq.weights.moving import Device
from fastseq.weights.quantizing import Weights

DEFAULT_THRESHOLD = 0.9


class Box(NamedTuple):
    """A bounding box in pixels of the upright image. It may extend slightly past the edges."""

    left: float
    top: float
    right: float
    bottom: float


class Detection(NamedTuple):
    label: str
    probability: float
    box: Box


class Detector:
    """A `DETR`. An image is a file name, a Pillow image, or uint8 (H, W) or (H, W, channels)."""

    def __init__(self, model: Any) -> None:
        if getattr(model, "head", None) != DETR.head:
            raise TypeError(f"model must be a DETR, not a {type(model).__name__}")
        self.model = model
        self._preprocessor = AspectRatioPreprocessor(model)

    @classmethod
    def load(
        cls,
        name_or_folder: StrPath,
        device: Device = "cpu",
        *,
        revision: str | None = None,
        weights: Weights | None = None,
    ) -> Self:
        """Loads a checkpoint by its folder or Hugging Face name."""
        return cls(open_family(DETR, name_or_folder, device, revision, weights))

    @property
    def labels(self) -> list[str]:
        return self.model.labels or [f"LABEL_{i}" for i in range(self.model.output_layer.params[0].shape[1] - 1)]

    def pixels(self, picture: ImageInput) -> Array:
        """Returns the model's input (3, H, W) for an image."""
        return self._preprocessor.pixels(picture)

    def detect(self, picture: ImageInput, threshold: float = DEFAULT_THRESHOLD) -> list[Detection]:
        """Returns the objects whose probability is above `threshold`, most likely first."""
        threshold = checks.number("threshold", threshold, 0, 1)
        image = as_image(picture)
        predictions = self.model.predict(self._preprocessor.scaled(self._preprocessor.resized(image)[None]))
        probabilities = np.exp(log_softmax(to_cpu(predictions.scores[0]).astype(np.float64)))[:, :-1]
        centres, sides = np.split(to_cpu(predictions.boxes[0]), 2, axis=1)
        corners = np.hstack([centres - sides / 2, centres + sides / 2]) * np.tile(image.size, 2)
        labels = self.labels
        found = [
            Detection(labels[probs.argmax()], float(probs.max()), Box(*box))
            for probs, box in zip(probabilities, corners.tolist(), strict=True)
            if probs.max() > threshold
        ]
        return sorted(found, key=lambda detection: -detection.probability)

    @staticmethod
    def draw(picture: ImageInput, detections: Iterable[Detection]) -> Any:
        """Returns a new Pillow image with each box and its label drawn on it."""
        image = as_image(picture)
        pen = require("PIL.ImageDraw").Draw(image)
        line = max(max(image.size) // 300, 1)
        font = require("PIL.ImageFont").load_default(max(7 * line, 11))
        for label, probability, box in detections:
            hue = zlib.crc32(ascii(label).encode()) / 2**32
            colour = tuple(round(255 * x) for x in colorsys.hsv_to_rgb(hue, 0.6, 1))
            pen.rectangle(box, outline=colour, width=line)
            text = f"{' '.join(label.split())} {probability:.0%}"
            corner = [max(min(box.left, image.width - font.getlength(text)), 0), max(box.top, 0)]
            pen.rectangle(pen.textbbox(corner, text, font), fill=colour, outline=colour)
            pen.text(corner, text, "black", font)
        return image

    def save_pretrained(self, folder: StrPath) -> None:
        """Writes a folder that `load` and `transformers` open."""
        self.model.preprocessing = self._preprocessor.config
        self.model.save_pretrained(folder)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model})"
