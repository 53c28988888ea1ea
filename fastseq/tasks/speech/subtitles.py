"""Writes segments as SubRip or WebVTT subtitles, or as JSON."""

import html
import json
import textwrap
from collections.abc import Iterable, Iterator

from fastseq.data.lines import printable
from fastseq.tasks.speech.segments import Segment

LINE_WIDTH = 42  # characters, as subtitlers have it
SHORTEST_CUE = 0.001  # seconds. A cue must end after it starts.
# SubRip has no escapes. A word joiner, which is invisible, keeps a player from reading text as markup or as a time.
SUBRIP_ESCAPES = {"<": "<\u2060", "{": "{\u2060", "-->": "--\u2060>"}


def _clock(seconds: float, decimal_point: str) -> str:
    whole, milliseconds = divmod(round(1000 * seconds), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal_point}{milliseconds:03}"


def _cues(segments: Iterable[Segment], decimal_point: str) -> Iterator[tuple[str, str]]:
    """Yields each segment's line of times, and its text. No cue starts before the last one has ended."""
    end = 0.0
    for segment in segments:
        start = max(segment.start, end)
        end = max(segment.end, start + SHORTEST_CUE)
        yield f"{_clock(start, decimal_point)} --> {_clock(end, decimal_point)}", _lines(segment.text)


def _lines(text: str) -> str:
    return "\n".join(textwrap.wrap(printable(text), LINE_WIDTH, break_on_hyphens=False))


def as_srt(segments: Iterable[Segment]) -> Iterator[str]:
    for number, (times, text) in enumerate(_cues(segments, ","), 1):
        for markup, escaped in SUBRIP_ESCAPES.items():
            text = text.replace(markup, escaped)
        yield f"{number}\n{times}\n{text}\n\n"


def as_vtt(segments: Iterable[Segment]) -> Iterator[str]:
    header = "WEBVTT\n\n"  # it waits for the first cue, so that a file which cannot be opened gives no output
    for times, text in _cues(segments, "."):
        yield f"{header}{times}\n{html.escape(text, quote=False)}\n\n"
        header = ""
    if header:
        yield header


def as_json(path: str, segments: list[Segment], text: str, words: bool) -> str:
    """Returns one line, so that the output for several files is JSON Lines."""
    listed = []
    for segment in segments:
        fields = segment._asdict() | {"words": [word._asdict() for word in segment.words]}
        listed.append({key: value for key, value in fields.items() if words or key != "words"})
    language = segments[0].language if segments else None
    whole = {"version": 1, "file": printable(path), "language": language, "text": text, "segments": listed}
    return json.dumps(whole, ensure_ascii=False) + "\n"
