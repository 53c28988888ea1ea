"""`Detector`, which finds the objects in an image with a DETR."""

import colorsys
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.data.images import ImageInput, as_image
from fastseq.extras import require
from fastseq.tasks.base import DETECTOR
from fastseq.tasks.classification.classifier import LabellingTask, log_softmax
from fastseq.tasks.vision.preprocessing import AspectRatioPreprocessor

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


class Detector(LabellingTask):
    """Detect the objects in an image with a `DETR`.

    Open one with `Detector.load`. See :doc:`/docs/images_and_audio`.

    An image is a file name, a Pillow image, or a uint8 array of shape (height, width) or (height, width, channels).

    Parameters
    ----------
    model : DETR

    Attributes
    ----------
    model : DETR
    """

    _kind = DETECTOR

    def __init__(self, model: Any) -> None:
        if getattr(model, "head", None) != "detection":
            raise TypeError(f"model must be a DETR, not a {type(model).__name__}")
        super().__init__(model)
        self._preprocessor = AspectRatioPreprocessor(model)

    def _stage(self, staging: Path, **config: object) -> None:
        self._model.preprocessing = self._preprocessor.config

    def pixels(self, picture: ImageInput) -> Array:
        """Return the model's input for one image, of shape (3, height, width).

        The image is resized, scaled and padded as ``model.preprocessing`` says. Every form of DETR's ``size`` is
        supported, and so is ``pad_size``.
        """
        return self._preprocessor.padded(self._preprocessor.pixels(picture))[0][0]

    def detect(self, picture: ImageInput, threshold: float = DEFAULT_THRESHOLD) -> list[Detection]:
        """Return the objects in an image, most likely first.

        Parameters
        ----------
        picture : str, path, Pillow image or array
        threshold : float, default 0.9
            Only objects whose probability is above this are returned.

        Returns
        -------
        list of named tuple
            Each has a `label`, a `probability` and a `box`. The box has `left`, `top`, `right` and `bottom`, in pixels
            of the image after its EXIF rotation. It may extend slightly past the edges.
        """
        threshold = checks.number("threshold", threshold, 0, 1)
        image = as_image(picture)
        predictions = self._model.predict(*self._preprocessor.padded(self._preprocessor.pixels(image)))
        probabilities = np.exp(log_softmax(to_cpu(predictions.scores[0])))[:, :-1]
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
        """Return a new Pillow image with the boxes and labels that `detect` returned drawn on it."""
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
