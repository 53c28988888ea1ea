"""Cuts images into the tiles that SmolVLM reads, and writes the tokens that hold their places in a prompt."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.data.chat_images import ChatImage
from fastseq.data.images import MAX_PIXELS, as_image
from fastseq.io.parsing import Json, unsupported
from fastseq.models.smolvlm import SmolVLM
from fastseq.tasks.vision.preprocessing import NAME, Preprocessor, checked_sizes
from fastseq.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from PIL.Image import Image

LARGEST_EDGE = 4096  # pixels; transformers shrinks any larger image
LANCZOS = 1  # Pillow's number for this filter
BOUNDARY, WHOLE_IMAGE = "<fake_token_around_image>", "<global-img>"
FAMILIES = {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}  # the start of each class's name in transformers


class Layout(NamedTuple):
    """How one image is resized and cut."""

    sizes: list[tuple[int, int]]  # the width and height after each resizing
    rows: int  # of tiles, or 0 if the image is a single tile
    columns: int


class Tiles(Sequence[Array]):
    """The pixel values (C, size, size) of a prompt's tiles. They are kept as bytes, at a quarter of the size."""

    def __init__(self, resized: list[Array], preprocessor: Preprocessor) -> None:
        self._resized = resized
        self._preprocessor = preprocessor

    def __len__(self) -> int:
        return len(self._resized)

    def __getitem__(self, index: int) -> Array:  # type: ignore[override]
        return self._preprocessor.scaled(self._resized[index][None])[0]


class Tiler(Preprocessor):
    """An image is resized to `longest_edge`, stretched to whole tiles, and cut. A last tile shows all of it."""

    def __init__(self, model: SmolVLM, tokenizer: Tokenizer) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._family = FAMILIES[model.config.checkpoint_type]
        channels, self._side, _ = model.tile_shape
        defaults: Json = {"image_processor_type": f"{self._family}ImageProcessor", "resample": LANCZOS}
        defaults |= {"size": {"longest_edge": 4 * self._side}, "max_image_size": {"longest_edge": self._side}}
        defaults |= {key: [0.5] * channels for key in ("image_mean", "image_std")}
        super().__init__(defaults | dict(model.preprocessing or {}), channels, self._family)
        if self.config["max_image_size"] != {"longest_edge": self._side}:
            raise unsupported(NAME, "max_image_size", self.config["max_image_size"])
        self._longest_edge = checked_sizes("size", self.config["size"], [{"longest_edge"}])["longest_edge"]
        checks.whole_number("the size of an image", self._longest_edge, 1, LARGEST_EDGE)
        self._splits = checks.flag("do_image_splitting", self.config.get("do_image_splitting", True))
        self._placeholder = tokenizer._inner.id_to_token(model.image_token_id)
        if self._placeholder not in tokenizer._special_tokens or BOUNDARY not in tokenizer._special_tokens:
            raise ValueError(f"the tokenizer needs the model's image token and {BOUNDARY} as special tokens")

    def processor_config(self) -> Json:
        """Returns what transformers needs to know in `processor_config.json`."""
        return {"processor_class": f"{self._family}Processor", "image_seq_len": self._model.tokens_per_tile}

    def layout(self, image: "Image", is_low_detail: bool) -> Layout:
        """The arithmetic is in the order of transformers', since rounding decides the number of tiles."""
        side = self._side
        long = side if is_low_detail else self._longest_edge
        short = _shorter_side(image.size, long)
        is_wide = image.width >= image.height
        sizes = [_oriented(long, max(short + short % 2, 1), is_wide)]
        if not self._splits:
            return Layout([*sizes, (side, side)], 0, 0)
        long = math.ceil(max(sizes[0]) / side) * side
        short = math.ceil(_shorter_side(sizes[0], long) / side) * side
        width, height = _oriented(long, max(short, side), sizes[0][0] >= sizes[0][1])
        grid = (height // side, width // side) if long > side else (0, 0)
        return Layout([*sizes, (width, height)], *grid)

    def tiles(self, image: "Image", layout: Layout) -> list[Array]:
        """Returns each tile as uint8 (size, size, C)."""
        side = self._side
        image = image.convert(self._mode) if image.mode != self._mode else image
        for size in layout.sizes:
            image = image.resize(size, self._filter)
        pixels = np.atleast_3d(np.asarray(image))
        corners = [(row * side, column * side) for row in range(layout.rows) for column in range(layout.columns)]
        parts = [pixels[top : top + side, left : left + side] for top, left in corners]
        return [*parts, np.atleast_3d(np.asarray(image.resize((side, side), self._filter)))]

    def tokens(self, layout: Layout) -> list[int]:
        """Returns the ids that replace an image's one placeholder. They begin and end with a special token."""
        tile = self._placeholder * self._model.tokens_per_tile
        text = ""
        for row in range(1, layout.rows + 1):
            text += "".join(f"{BOUNDARY}<row_{row}_col_{column}>{tile}" for column in range(1, layout.columns + 1))
            text += "\n"
        text += "\n" if layout.rows else ""
        return self._tokenizer.encode(f"{text}{BOUNDARY}{WHOLE_IMAGE}{tile}{BOUNDARY}", special=True)

    def expanded(self, ids: Sequence[int], layouts: Sequence[Layout]) -> list[list[int]]:
        """Returns for each of the ids what takes its place: the tokens of the next image, or else itself."""
        placeholder = self._model.image_token_id
        if (count := list(ids).count(placeholder)) != len(layouts):
            raise ValueError(f"the chat has {len(layouts)} images, but its template writes {count} {self._placeholder}")
        unused = iter(layouts)
        return [self.tokens(next(unused)) if i == placeholder else [i] for i in ids]

    def prompt(self, ids: Sequence[int], images: Sequence[ChatImage]) -> tuple[list[int], Tiles]:
        """Returns the prompt with each image's tokens, and the tiles. Those are incomplete if it is too long to run."""
        layouts = []
        tiles: list[Array] = []
        inline_pixels = 0
        for source, is_low_detail in images:
            image = as_image(source)
            inline_pixels += image.width * image.height if isinstance(source, bytes) else 0
            if inline_pixels > MAX_PIXELS:  # a few kilobytes can take seconds to decode
                raise ValueError(f"the inline images of a prompt may have {MAX_PIXELS:,} pixels in all; shrink them")
            layouts.append(self.layout(image, is_low_detail))
            if len(tiles) * self._model.tokens_per_tile <= self._model.max_len:
                tiles += self.tiles(image, layouts[-1])
        return [i for part in self.expanded(ids, layouts) for i in part], Tiles(tiles, self)


def _shorter_side(size: tuple[int, int], long: int) -> int:
    aspect_ratio = size[0] / size[1]
    return int(long / aspect_ratio if aspect_ratio >= 1 else long * aspect_ratio)


def _oriented(long: int, short: int, is_wide: bool) -> tuple[int, int]:
    return (long, short) if is_wide else (short, long)


def tiler_for(model: object, tokenizer: Tokenizer) -> Tiler | None:
    return Tiler(model, tokenizer) if isinstance(model, SmolVLM) else None
