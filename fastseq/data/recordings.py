"""Reads a table of audio files and their transcripts."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fastseq.data.records import OnError, Record, Rows, read_records

AUDIO_NAMES = "audio", "audio_filepath", "audio_path", "file_name", "filename", "file", "path", "wav"
TEXT_NAMES = "text", "sentence", "transcription", "transcript"
PART_NAMES = "offset", "start", "end", "start_time", "end_time", "begin_time"  # they would pick a part of the file


@dataclass(slots=True)
class Recording(Record):
    folder: Path = Path()  # of the table, from which a relative path starts

    def _column(self, names: Sequence[str], content: str) -> str:
        if (name := next((x for x in names if self.peek(x) is not None), None)) is None:
            raise self.fault(f"it needs {content} in a column such as {names[0]!r}, but has {list(self.fields)}")
        return name

    def path(self) -> Path:
        for name in PART_NAMES:
            if self.get(name) not in (None, "", 0, "0", "0.0"):
                raise self.fault(f"its {name!r} picks a part of a file, which is not supported; cut the audio first")
        column = self._column(AUDIO_NAMES, "the name of an audio file")
        if isinstance(value := self.get(column), os.PathLike):
            return self.folder / value
        return self.folder / self.text(column).strip()

    def transcript(self, column: str | None) -> str:
        """It is empty for a recording without speech."""
        return " ".join(self.text(column or self._column(TEXT_NAMES, "a transcript"), may_be_empty=True).split())

    def language(self, known: Sequence[str]) -> str | None:
        if not self.has("language"):
            return None
        if (code := self.text("language").strip().lower()) not in known:
            raise self.fault(f"its language must be one of the codes {', '.join(sorted(known))}, not {code!r}")
        return code


def read_recordings(rows: Rows, encoding: str = "utf-8", name: str = "rows") -> list[Recording]:
    folder = Path(rows).parent if isinstance(rows, str | os.PathLike) else Path()
    return [Recording(x.place, x.fields, folder=folder) for x in read_records(rows, encoding, name)]


@contextmanager
def reported_to(on_error: OnError) -> Iterator[None]:
    """Gives the error of an unreadable file to `on_error`, if there is one, and skips the rest of the block."""
    try:
        yield
    except (OSError, ValueError) as error:
        if on_error is None:
            raise
        on_error(error)
