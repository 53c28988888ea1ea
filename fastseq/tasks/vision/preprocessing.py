"""Converts an image to the pixel values that a model was trained on, as its `preprocessing` specifies."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.data.images import ImageInput, as_image
from fastseq.io.parsing import check_keys, unsupported

LONGEST_SIDE = 10_000  # the longest side that a model's config may ask for
NAME = "the model's preprocessing"
SIZE_KEYS = {"height", "width"}, {"max_height", "max_width"}, {"shortest_edge", "longest_edge"}
BILINEAR = 2  # Pillow's number for this filter


class Preprocessor:
    """Works in two steps: resizing gives bytes, which are cheap to cache, and scaling then gives floats."""

    def __init__(self, config: Mapping[str, Any], n_channels: int, family: str) -> None:
        """`family` begins the name of the class in transformers whose steps these are."""
        endings = "ImageProcessor", "ImageProcessorFast", "ImageProcessorPil", "FeatureExtractor"
        classes = [family + ending for ending in endings]
        check_keys(dict(config), NAME, {"do_center_crop": [False], "do_resize": [True], "auto_map": []})
        check_keys(dict(config), NAME, dict.fromkeys(["image_processor_type", "feature_extractor_type"], classes))
        if n_channels not in (1, 3):
            raise ValueError(f"the model reads {n_channels} channels, but an image has 1 or 3")
        self.config = dict(config)
        self._mode = "RGB" if n_channels == 3 else "L"
        self._filter = checks.whole_number("resample", config.get("resample", BILINEAR), 0, 5)
        levels = np.arange(256.0)[None].repeat(n_channels, axis=0)  # (C, 256): the float value of each byte
        if config.get("do_rescale", True):
            levels *= checks.number("rescale_factor", config.get("rescale_factor", 1 / 255))
        if config.get("do_normalize", True):
            levels -= _for_each_channel(config, "image_mean", n_channels)
            if not (std := _for_each_channel(config, "image_std", n_channels)).all():
                raise ValueError("image_std holds a zero")
            levels /= std
        self._levels = levels.astype(np.float32)

    def _size_for(self, width: int, height: int) -> Sequence[int]:
        """Returns the width and height after resizing."""
        raise NotImplementedError

    def resized(self, image: Any) -> Array:
        """Resizes a Pillow image, and returns uint8 (H, W, C)."""
        image = image if image.mode == self._mode else image.convert(self._mode)
        return np.atleast_3d(np.asarray(image.resize(tuple(self._size_for(*image.size)), self._filter)))

    def scaled(self, resized: Array) -> Array:
        """Rescales and normalises uint8 (N, H, W, C) into float32 (N, C, H, W)."""
        return np.stack([levels.take(resized[..., channel]) for channel, levels in enumerate(self._levels)], axis=1)

    def pixels(self, image: ImageInput) -> Array:
        """Resizes and scales one image, and returns (C, H, W)."""
        return self.scaled(self.resized(as_image(image))[None])[0]


def _for_each_channel(config: Mapping[str, Any], key: str, n_channels: int) -> Array:
    values = config[key] if isinstance(config[key], list | tuple) else [config[key]]
    if len(values) not in (1, n_channels):
        raise ValueError(f"{key} has {len(values)} numbers, but the model reads {n_channels} channels")
    return np.array([[checks.number(key, value)] for value in values])


def checked_sizes(key: str, size: object, allowed: Sequence[set[str]]) -> dict[str, int]:
    given = {name: x for name, x in size.items() if x is not None} if isinstance(size, dict) else {}
    if set(given) not in allowed:
        raise unsupported(NAME, key, size)
    return {name: checks.whole_number(name, x, 1, LONGEST_SIDE) for name, x in given.items()}


class FixedSizePreprocessor(Preprocessor):
    """Stretches every image to the fixed size that a ViT takes."""

    def __init__(self, model: Any) -> None:
        self._side = model.image_size
        square = {"height": self._side, "width": self._side}
        defaults: dict[str, object] = {"image_processor_type": "ViTImageProcessor", "size": square}
        defaults |= {key: [0.5] * model.n_channels for key in ("image_mean", "image_std")}
        super().__init__(defaults | dict(model.preprocessing or {}), model.n_channels, "ViT")
        if self.config.get("do_pad") and self.config.get("pad_size") not in (None, self._side, square):
            raise unsupported(NAME, "pad_size", self.config["pad_size"])
        if self.config["size"] not in (self._side, square, [self._side] * 2):
            raise ValueError(f"the model's preprocessing has size = {self.config['size']}, but it reads {self._side}")

    def _size_for(self, width: int, height: int) -> Sequence[int]:
        return [self._side, self._side]


class AspectRatioPreprocessor(Preprocessor):
    """By default, resizes the shorter side to `shortest_edge`, unless the longer would then exceed `longest_edge`."""

    def __init__(self, model: Any) -> None:
        defaults = {
            "image_processor_type": "DetrImageProcessor",
            "size": {"shortest_edge": 800, "longest_edge": 1333},
            "image_mean": [0.485, 0.456, 0.406],
            "image_std": [0.229, 0.224, 0.225],
        }
        super().__init__(defaults | dict(model.preprocessing or {}), 3, "Detr")
        size = self.config["size"]
        if not isinstance(size, dict):  # older configs give a single number
            size = {"shortest_edge": size, "longest_edge": self.config.get("max_size", 1333)}
        self._size = checked_sizes("size", size, SIZE_KEYS)
        pad_size = self.config.get("pad_size") if self.config.get("do_pad", True) else None
        self._pad_size = pad_size and checked_sizes("pad_size", pad_size, SIZE_KEYS[:1])

    def padded(self, pixels: Array) -> tuple[Array, Array | None]:
        """Pads pixels (3, H, W) to any `pad_size`. Returns a batch of one, and its mask if it needs one."""
        if not self._pad_size:
            return pixels[None], None
        widths = [(0, self._pad_size["height"] - pixels.shape[1]), (0, self._pad_size["width"] - pixels.shape[2])]
        if min(map(sum, widths)) < 0:
            raise ValueError(f"the resized image of {pixels.shape[1:]} is larger than the model's pad_size")
        return np.pad(pixels, [(0, 0), *widths])[None], np.pad(np.ones(pixels.shape[1:], bool), widths)[None]

    def _size_for(self, width: int, height: int) -> Sequence[int]:
        size = self._size
        if "height" in size:
            return [size["width"], size["height"]]
        if "max_height" in size:
            scale = min(size["max_height"] / height, size["max_width"] / width)
            return [max(int(width * scale), 1), max(int(height * scale), 1)]
        short, long = sorted([width, height])
        shorter, longest = size["shortest_edge"], size["longest_edge"]
        wanted = longest * short / long if long / short * shorter > longest else shorter
        if round(wanted) == short:
            return [width, height]
        sides = [max(round(wanted), 1), max(int(wanted * long / short), 1)]
        return sides if width < height else sides[::-1]
