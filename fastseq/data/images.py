"""Picture files as people have them, by way of Pillow."""

import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.data.records import Record
from fastseq.extras import require
from fastseq.files import StrPath, files_in

MOST_PIXELS = 170_000_000
FORMATS = "JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM"  # Pillow hands some others to outside programs
SUFFIXES = ".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm"
UNREADABLE = (".heic",)  # and so named in an error, not passed over
Picture = Any  # a file's name, an image of Pillow's, or bytes (H, W) or (H, W, channels)


def _as_shown(image: Any) -> Any:
    """Upright, in RGB, and over white where it is transparent."""
    pillow = require("PIL.Image")
    image = require("PIL.ImageOps").exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":  # which `convert` would clip at 255
        values = np.asarray(image)
        white = 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its values are not from 0 to {white:,}, so it is unclear which is black and which white")
        image = pillow.fromarray((values * np.float32(255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _opened(path: StrPath) -> Any:
    pillow = require("PIL.Image")
    pillow.init()
    formats = [name for name in FORMATS if name in pillow.OPEN]  # AVIF came with Pillow 11.2
    too_large = f"it has more than {MOST_PIXELS:,} pixels"
    with Path(path).open("rb") as file, warnings.catch_warnings(action="ignore"):  # of odd metadata, and of size
        try:
            image = pillow.open(file, formats=formats)
            if image.width * image.height <= MOST_PIXELS:
                return _as_shown(image)
            cause = too_large
        except pillow.DecompressionBombError:
            cause = too_large
        except pillow.UnidentifiedImageError:
            cause = f"it is none of {', '.join(formats)}; convert it to one" if file.seek(0, 2) else "it is empty"
        except Exception as error:  # each decoder has its own kinds
            cause = str(error) or type(error).__name__
    raise ValueError(f"{path} cannot be read as a picture: {cause}")


def as_image(picture: Picture) -> Any:
    """-> an image of Pillow's, in RGB"""
    if isinstance(picture, str | os.PathLike):
        return _opened(picture)
    pillow = require("PIL.Image")
    if not isinstance(picture, pillow.Image):
        if isinstance(picture, list | tuple):
            raise TypeError("a picture is a file's name, an image of Pillow's or an array, not a list")
        values = checks.array("a picture", picture)
        if values.dtype != np.uint8 or values.ndim < 2 or values.shape[2:] not in ((), (1,), (3,), (4,)):
            raise ValueError(
                f"a picture's array must be uint8, (H, W) or (H, W, channels), not {values.dtype} {values.shape}"
            )
        picture = pillow.fromarray(values[:, :, 0] if values.shape[2:] == (1,) else values)
    if not picture.width * picture.height:
        raise ValueError("a picture has no pixels")
    return _as_shown(picture)


def read_image(path: StrPath) -> Array:
    """A picture file as a viewer shows it: upright, and over white where it is transparent -> uint8 (H, W, 3)"""
    return np.array(_opened(path))


def labelled_pictures(folder: StrPath) -> list[Record]:
    """From a folder with a folder for each class. A record's place is its file."""
    records = []
    for path in files_in(folder, SUFFIXES, UNREADABLE):
        name = path.relative_to(folder)
        if len(name.parts) < 2:
            raise ValueError(f"{path} has no class: each picture must be in a folder that is named after its class")
        size = path.stat().st_size if path.exists() else None
        records.append(Record(str(path), {"picture": name.as_posix(), "label": name.parts[0], "bytes": size}))
    return records
