"""Atomic writes and size-limited reads."""

import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from fastseq.interrupts import raising_on_termination

StrPath = str | os.PathLike[str]
PARTIAL_FILES = ".*.partial"  # temporary files that a killed process can leave behind
LARGEST_SETTINGS, LARGEST_VOCABULARY_FILE = 16 << 20, 512 << 20  # bytes
READER_WAITS, READER_WAIT_SECONDS = 100, 0.1


def read_at_most(path: StrPath, limit: int) -> bytes:
    if (size := Path(path).stat().st_size) > limit:
        raise ValueError(f"{path} has {size:,} bytes, but a file of its kind may have {limit:,}")
    return Path(path).read_bytes()


def move_over(source: Path, target: Path) -> None:
    """Replaces `target`. Windows refuses while either file is open, as in a virus scanner, so there this waits."""
    for waits_left in reversed(range(READER_WAITS)):
        try:
            source.replace(target)
            return
        except PermissionError as error:
            if sys.platform != "win32" or target.is_dir():
                raise
            if not waits_left:
                reason = "it cannot be replaced; another program may have it open"
                raise PermissionError(error.errno, reason, str(target)) from error
        time.sleep(READER_WAIT_SECONDS)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a new file that replaces `path` once it is complete. A stop or a full disk leaves the old file intact."""
    target = path.resolve()  # follow a symlink instead of replacing it
    partial = target.with_name(PARTIAL_FILES.replace("*", os.urandom(6).hex()))
    with raising_on_termination():
        try:
            with partial.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            move_over(partial, target)
        except OSError as error:
            if error.errno is None or error.filename not in (None, str(partial)):  # it is about some other file
                raise
            raise OSError(error.errno, error.strerror, str(path)) from None
        finally:
            partial.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def write_json(path: Path, content: object) -> None:
    write_atomically(path, json.dumps(content, indent=2, default=lambda number: number.item()).encode() + b"\n")


def relative_path(path: Path, start: Path) -> str:
    """Spells a resolved path from `start`. It begins with a dot, so that it is never taken for a name on the hub."""
    if path.drive != start.resolve().drive:  # Windows has no relative path to another drive
        return str(path)
    relative = Path(os.path.relpath(path, start.resolve())).as_posix()
    return relative if relative.startswith(".") else f"./{relative}"


def files_in(folder: StrPath, suffixes: Sequence[str], others: Sequence[str] = ()) -> list[Path]:
    """Returns the sorted, non-hidden files at any depth that end in `suffixes` or `others`. Raises if none do."""
    found: list[Path] = []
    seen: set[Path] = set()  # guards against cycles, since symlinks are followed

    def fail(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        seen.add(Path(parent).resolve())
        folders[:] = sorted(x for x in folders if not x.startswith(".") and Path(parent, x).resolve() not in seen)
        found += [Path(parent, x) for x in names if not x.startswith(".") and x.lower().endswith((*suffixes, *others))]
    if not found:
        raise ValueError(f"{folder} is a folder, and holds no file that ends in {', '.join(suffixes)}")
    return sorted(found)
