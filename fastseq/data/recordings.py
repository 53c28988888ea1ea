"""Reads the columns of a table of audio files and their transcripts."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fastseq.data.records import OnError, Record

AUDIO_NAMES = "audio", "audio_filepath", "audio_path", "file_name", "filename", "file", "path", "wav"
TEXT_NAMES = "text", "sentence", "transcription", "transcript"
PART_NAMES = "offset", "start", "end", "start_time", "end_time", "begin_time"  # they would pick a part of the file


def _column(record: Record, names: Sequence[str], content: str) -> str:
    if (name := next((x for x in names if record.peek(x) is not None), None)) is None:
        raise record.fault(f"it needs {content} in a column such as {names[0]!r}, but has {list(record.fields)}")
    return name


def audio_path(record: Record) -> Path:
    for name in PART_NAMES:
        if record.get(name) not in (None, "", 0, "0", "0.0"):
            raise record.fault(f"its {name!r} picks a part of a file, which is not supported; cut the audio first")
    column = _column(record, AUDIO_NAMES, "the name of an audio file")
    if isinstance(value := record.get(column), os.PathLike):
        return record.folder / value
    return record.folder / record.text(column).strip()


def transcript(record: Record, column: str | None) -> str:
    """It is empty for a recording without speech."""
    return " ".join(record.text(column or _column(record, TEXT_NAMES, "a transcript"), may_be_empty=True).split())


def stated_language(record: Record, known: Sequence[str]) -> str | None:
    if not record.has("language"):
        return None
    if (code := record.text("language").strip().lower()) not in known:
        raise record.fault(f"its language must be one of the codes {', '.join(sorted(known))}, not {code!r}")
    return code


@contextmanager
def reported_to(on_error: OnError) -> Iterator[None]:
    """Gives the error of an unreadable file to `on_error`, if there is one, and skips the rest of the block."""
    try:
        yield
    except (OSError, ValueError) as error:
        if on_error is None:
            raise
        on_error(error)
