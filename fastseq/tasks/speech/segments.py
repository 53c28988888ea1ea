"""The parts of a transcript."""

from collections.abc import Sequence
from typing import NamedTuple

UNSPACED = "zh", "yue", "ja", "th", "lo", "my", "km", "bo"  # the languages that are written without spaces


class Word(NamedTuple):
    start: float  # in seconds
    end: float
    text: str


class Segment(NamedTuple):
    start: float  # in seconds
    end: float
    text: str
    language: str  # the language that was spoken
    words: tuple[Word, ...] = ()  # only if they were asked for


class Transcript(NamedTuple):
    text: str
    language: str | None  # None if no language was given and there was no speech
    segments: list[Segment]


def is_unspaced(language: str, translated: bool) -> bool:
    return language in UNSPACED and not translated


def joined_text(segments: Sequence[Segment], translated: bool) -> str:
    """Puts a space between two segments, unless both are written without spaces."""
    parts = []
    was_unspaced = True
    for segment in segments:
        unspaced = is_unspaced(segment.language, translated)
        parts += ["" if unspaced and was_unspaced else " ", segment.text]
        was_unspaced = unspaced
    return "".join(parts).lstrip()
