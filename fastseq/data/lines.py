"""Text files as lists of lines. Only a line feed ends a line."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from fastseq.files import StrPath

SURROGATE = re.compile("[\ud800-\udfff]")


@contextmanager
def decoding_errors(name: str, encoding: str, file: BinaryIO | None = None) -> Iterator[None]:
    """Explains them. The data is decoded whole, unless a `file` is being read."""
    try:
        yield
    except LookupError:
        raise ValueError(f"{encoding!r} is not a text encoding; try utf-8, cp932, euc_jp or utf-16") from None
    except UnicodeError as error:
        place = ""
        if isinstance(error, UnicodeDecodeError):
            line, back = error.object.count(b"\n", 0, error.start) + 1, len(error.object) - error.start
            place = f" (line {line})" if file is None else f" (byte {file.tell() - back:,})"
        advice = "mend it there, or name its encoding, such as --encoding cp932 for Shift_JIS, or utf-16"
        if not encoding.lower().startswith("utf"):
            advice = "leave --encoding out for UTF-8; one encoding has to serve all the files"
        raise ValueError(f"{name} is not {encoding} text{place}; {advice}") from None


def split_lines(data: bytes, encoding: str, name: str) -> list[str]:
    """Without a byte-order mark or line ends."""
    with decoding_errors(name, encoding):
        text = data.decode(encoding)
    *lines, last = text.removeprefix("\ufeff").split("\n")
    return [line.removesuffix("\r") for line in ([*lines, last] if last else lines)]


def read_lines(path: StrPath, encoding: str = "utf-8") -> list[str]:
    """The file's lines, blank ones included, without a byte-order mark or line ends."""
    return split_lines(Path(path).read_bytes(), encoding, str(path))


def read_parallel(source: StrPath, target: StrPath, encoding: str = "utf-8") -> tuple[list[str], list[str]]:
    """The lines of two files that translate each other. One may have more blank lines at its end."""
    sources, targets = read_lines(source, encoding), read_lines(target, encoding)
    count = min(len(sources), len(targets))
    if any(line.strip() for line in sources[count:] + targets[count:]):
        raise ValueError(f"{source} has {len(sources):,} lines but {target} has {len(targets):,}; they must pair up")
    return sources[:count], targets[:count]


def checked_lines(name: str, lines: Iterable[str]) -> list[str]:
    if isinstance(lines, str | bytes) or not isinstance(lines, Iterable):
        raise TypeError(f"{name} must be a list of strings, not {type(lines).__name__}")
    lines = list(lines)
    for i, line in enumerate(lines):
        if not isinstance(line, str):
            raise TypeError(f"{name}[{i}] must be a string, not {type(line).__name__}")
        if not line.isascii() and SURROGATE.search(line):
            raise ValueError(f"{name}[{i}] holds a lone surrogate, so it was probably read in the wrong encoding")
    return lines


def checked_pairs(names: tuple[str, str], first: Iterable[str], second: Iterable[str]) -> tuple[list[str], list[str]]:
    first, second = checked_lines(names[0], first), checked_lines(names[1], second)
    if len(first) != len(second):
        raise ValueError(f"there are {len(first):,} {names[0]} but {len(second):,} {names[1]}")
    return first, second
