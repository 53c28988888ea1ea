"""Finds the images in a chat, in the forms of transformers, OpenAI, TRL and LLaMA-Factory."""

import base64
import binascii
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fastseq.data.chat_formats import CHAT_KEYS, Message
from fastseq.data.images import SUFFIXES, ImageInput
from fastseq.data.records import Record
from fastseq.tokenizer.chat import IMAGE_TYPES, Messages, with_plain_contents

PLACEHOLDER = "<image>"  # in the text of an example that lists its images apart
SOURCE_KEYS = "image", "image_url", "path", "url", "value"
LONGEST_NAME = 1024  # characters
TEXT_FIELDS = "prompt", "completion", "text", "system", "instruction", "input", "output", "response"
DATA_URL = re.compile(r"(?i)data:[^,]{0,100};base64,")
OTHER_URL = re.compile(r"(?i)[a-z][a-z0-9+.-]+://|data:")


class ChatImage(NamedTuple):
    source: ImageInput
    is_low_detail: bool = False  # if so, it is shrunk to a single tile


def checked_images(images: object) -> Sequence[ImageInput]:
    if images is not None and not isinstance(images, list | tuple):
        raise TypeError(f"images must be a list, not {type(images).__name__}")
    return images or []


def user_content(text: str, images: Sequence[ImageInput]) -> list[Message]:
    """Returns the content of a message that shows the images and then asks about them."""
    return [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]


def _is_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_TYPES


def _readable(source: object, folder: Path) -> ImageInput:
    """Returns what `as_image` takes. It never fetches anything."""
    if isinstance(source, Mapping) and set(source) <= {"bytes", "path"}:  # as a Parquet file of `datasets` holds it
        source = source.get("bytes") or source.get("path")
    if not isinstance(source, str):
        return source
    if header := DATA_URL.match(source):
        try:
            return base64.b64decode("".join(source[header.end() :].split()), validate=True)
        except (binascii.Error, ValueError):
            raise ValueError("an image's data URL is not valid base64") from None
    if OTHER_URL.match(source):
        raise ValueError("fastseq fetches no URL; give the image as a file, or as data:image/png;base64,...")
    if len(source) > LONGEST_NAME:
        raise ValueError("an image's name is too long for a file; base64 must begin as in data:image/png;base64,")
    return folder / source


def _image_in(part: Message, folder: Path) -> ChatImage:
    fields = {key: value for key, value in part.items() if value is not None and key != "type"}
    if isinstance(fields.get("image_url"), Mapping):
        fields |= fields.pop("image_url")
    detail = fields.pop("detail", None) or "auto"
    if detail not in ("auto", "high", "low"):
        raise ValueError(f"an image's 'detail' must be 'auto', 'high' or 'low', not {detail!r}")
    if len(fields) != 1 or not fields.keys() <= set(SOURCE_KEYS):
        found = ", ".join(map(repr, fields)) or "nothing"
        raise ValueError(f"an image needs just one of 'image', 'path' and 'image_url', but has {found}")
    (source,) = fields.values()
    return ChatImage(_readable(source, folder), detail == "low")


def split_images(messages: Messages, folder: Path = Path()) -> tuple[list[Message], list[ChatImage]]:
    """Returns the messages as a chat template takes them, and their images in order. Paths start from `folder`."""
    plain = with_plain_contents(messages)
    images = []
    for message in plain:
        if isinstance(parts := message["content"], list):
            if message["role"] == "assistant":
                raise ValueError("an answer has an image, but the model writes only text")
            images += [_image_in(part, folder) for part in parts if _is_image(part)]
            message["content"] = [{"type": "image"} if _is_image(part) else part for part in parts]
    return plain, images


def listed_images(record: Record) -> list[object]:
    """Returns the sources of the images that an example has in a field of their own."""
    keys = [key for key in ("images", "image") if record.has(key)]
    if len(keys) > 1:
        raise record.fault("it has both 'image' and 'images'")
    if not keys:
        return []
    is_one = not record.holds_list(keys[0]) or getattr(record.peek(keys[0]), "ndim", 1) in (2, 3)
    return [record.get(keys[0])] if is_one else record.items(keys[0])


def _strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str | os.PathLike):
        yield str(value)
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings_in(item)


def _names_an_image(text: str) -> bool:
    return text.strip().lower().endswith(SUFFIXES)


def _sources_in(value: object) -> Iterator[object]:
    if isinstance(value, Mapping) and _is_image(value):
        for source in (value.get(key) for key in SOURCE_KEYS):
            yield source.get("url") if isinstance(source, Mapping) and "url" in source else source
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _sources_in(item)


def image_files(record: Record) -> list[Path]:
    """Returns the files of the images that the example lists, or has in its messages."""
    try:
        sources = [_readable(x, record.folder) for x in (*listed_images(record), *_sources_in(record.fields))]
    except ValueError as error:
        raise record.fault(str(error).removeprefix(f"{record.place}: ")) from None
    return [Path(source) for source in sources if isinstance(source, os.PathLike) and os.path.isfile(source)]


def refuse_missing_images(record: Record) -> None:
    """For an example in which no image was found. A model that reads images would make up what it was meant to see."""
    for name, value in record.fields.items():
        is_text = str(name).lower() in (*TEXT_FIELDS, *CHAT_KEYS)
        if is_text and any(PLACEHOLDER in text for text in _strings_in(value)):
            raise record.fault(f"its {name!r} has {PLACEHOLDER}, but it lists no 'images'")
        if not is_text and any(map(_names_an_image, _strings_in(value))):
            raise record.fault(f"its {name!r} names an image, but only 'image' and 'images' are read; rename it")


def _with_open_places(content: object) -> object:
    """Returns the content as a list of parts, in which each placeholder is an image without a source."""
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if not isinstance(parts, list):
        return content
    found: list[object] = []
    for part in parts:
        if isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str):
            pieces = re.split(f"({PLACEHOLDER})", part["text"])
            found += [{"type": "image"} if x == PLACEHOLDER else {"type": "text", "text": x} for x in pieces if x]
        else:
            found.append(dict(part) if _is_image(part) else part)
    return found


def with_listed_images(record: Record, messages: list[Message]) -> list[Message]:
    """Puts an example's 'images' where its messages leave places for them, or else before its first question."""
    if not (images := listed_images(record)):
        return messages
    if not isinstance(messages, list) or not all(isinstance(message, Mapping) for message in messages):
        raise record.fault("its 'messages' must be a list of objects, each with a 'role' and a 'content'")
    messages = [{**message, "content": _with_open_places(message.get("content"))} for message in messages]
    with_parts = [message for message in messages if isinstance(message["content"], list)]
    places = [part for message in with_parts for part in message["content"] if _is_image(part)]
    if any(part.get(key) is not None for part in places for key in SOURCE_KEYS):
        raise record.fault("it lists its images, but also has one inside a message; give them in one way")
    questions = [message for message in with_parts if message.get("role") == "user"]
    if questions and not places:
        places = [{"type": "image"} for _ in images]
        questions[0]["content"][:0] = places
    if len(places) != len(images):
        raise record.fault(f"it lists {len(images)} images, but its messages have places for {len(places)}")
    for i, (place, image) in enumerate(zip(places, images, strict=True)):
        if place.pop("index", None) not in (None, i):
            raise record.fault("the 'index' of its images must count them in order, from 0")
        place["image"] = image
    return messages
