"""Reads image files with Pillow."""

import io
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.data.records import Record
from fastseq.extras import require
from fastseq.files import StrPath, files_in

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 170_000_000
FORMATS = "JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM"  # Pillow runs external programs for some others
SUFFIXES = ".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm"
UNREADABLE = (".heic",)  # these get an error message instead of being skipped
ImageInput = Any  # a file's name or bytes, a Pillow image, or a uint8 array (H, W) or (H, W, channels)


def _as_displayed(image: Any) -> Any:
    """Applies the EXIF orientation, converts to RGB, and fills transparent areas with white."""
    pillow = require("PIL.Image")
    image = require("PIL.ImageOps").exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":  # `convert` would clip these modes at 255
        values = np.asarray(image)
        white = 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its values are not from 0 to {white:,}, so it is unclear which is black and which white")
        image = pillow.fromarray((values * np.float32(255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _open_image(path: StrPath) -> Any:
    with Path(path).open("rb") as file:
        return _decoded(file, str(path))


def _decoded(file: BinaryIO, name: str) -> "Image":
    pillow = require("PIL.Image")
    pillow.init()
    formats = [name for name in FORMATS if name in pillow.OPEN]  # AVIF came with Pillow 11.2
    too_large = f"it has more than {MAX_PIXELS:,} pixels"
    with warnings.catch_warnings(action="ignore"):  # ignore metadata and size warnings
        try:
            image = pillow.open(file, formats=formats)
            if image.width * image.height <= MAX_PIXELS:
                return _as_displayed(image)
            cause = too_large
        except pillow.DecompressionBombError:
            cause = too_large
        except pillow.UnidentifiedImageError:
            cause = f"it is none of {', '.join(formats)}; convert it to one" if file.seek(0, 2) else "it is empty"
        except Exception as error:  # each decoder raises its own exception types
            cause = str(error) or type(error).__name__
    raise ValueError(f"{name} cannot be read as an image: {cause}")


def as_image(image: ImageInput) -> Any:
    """Returns a Pillow image in RGB."""
    if isinstance(image, str | os.PathLike):
        return _open_image(image)
    if isinstance(image, bytes):
        return _decoded(io.BytesIO(image), "the inline data")
    pillow = require("PIL.Image")
    if not isinstance(image, pillow.Image):
        if not hasattr(image, "shape"):
            raise TypeError(f"an image must be a file name, a Pillow image or an array, not a {type(image).__name__}")
        values = checks.array("an image", image)
        if values.dtype != np.uint8 or values.ndim < 2 or values.shape[2:] not in ((), (1,), (3,), (4,)):
            raise ValueError(
                f"an image's array must be uint8, (H, W) or (H, W, channels), not {values.dtype} {values.shape}"
            )
        image = pillow.fromarray(values[:, :, 0] if values.shape[2:] == (1,) else values)
    if not image.width * image.height:
        raise ValueError("an image has no pixels")
    return _as_displayed(image)


def read_image(path: StrPath) -> Array:
    """Read an image file as an RGB array, the way that a viewer would show it.

    The image is rotated upright according to its EXIF data. Greyscale becomes RGB, with white at 65,535 in a 16-bit
    image, and transparent areas become white. Only the first frame of an animation is read, and colour profiles are
    ignored. This function needs the ``vision`` extra.

    Parameters
    ----------
    path : str or path
        A JPEG, PNG, WebP, AVIF, GIF, BMP, TIFF or PPM file of up to 170 million pixels. HEIC is not supported.

    Returns
    -------
    uint8 array of shape (height, width, 3)

    Raises
    ------
    ValueError
        If the file is damaged, too large, or in another format.
    """
    return np.array(_open_image(path))


def labelled_images(folder: StrPath) -> list[Record]:
    """Lists the images of a folder that has one subfolder for each class. A record's `place` is its file's path."""
    records = []
    for path in files_in(folder, SUFFIXES, UNREADABLE):
        name = path.relative_to(folder)
        if len(name.parts) < 2:
            raise ValueError(f"{path} has no class: each image must be in a folder that is named after its class")
        size = path.stat().st_size if path.exists() else None
        fields = {"picture": name.as_posix(), "label": name.parts[0], "bytes": size}
        records.append(Record(str(path), fields, used=tuple(fields)))
    return records
