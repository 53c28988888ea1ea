"""Reads text files as lists of lines. Lines end with LF, or with CR in a text that has no LF."""

import codecs
import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from fastseq.files import StrPath

SURROGATE = re.compile("[\ud800-\udfff]")
UTF16_BOMS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"\xff", b"\xfe"  # the two BOMs, and their first bytes
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\ud800-\udfff]")
BYTES_AT_ONCE = 1 << 20
MAX_NUL_FRACTION = 0.05  # as a fraction of a text's characters
OTHER_CAUSES = "If it is compressed, as a .gz or a .zip is, unpack it first"


@contextmanager
def _decoding_errors(name: str, encoding: str, lines_before: int = 0, bytes_read: int = 0) -> Iterator[None]:
    try:
        yield
    except LookupError:
        raise ValueError(f"{encoding!r} is not a text encoding; try utf-8, cp932, euc_jp or utf-16") from None
    except UnicodeError as error:
        place = ""
        if isinstance(error, UnicodeDecodeError):
            line = lines_before + error.object.count(b"\n", 0, error.start) + 1
            place = f" (line {line:,}, byte {bytes_read - len(error.object) + error.start:,})"
        advice = (
            "fix it there, or name its encoding, such as --encoding cp1252, cp932 for Shift_JIS, utf-16 or utf-16-le"
        )
        if not encoding.lower().startswith(("utf-8", "utf8")):
            advice = "leave --encoding out for UTF-8; one encoding has to serve all the files"
        raise ValueError(f"{name} is not {encoding} text{place}; {advice}. {OTHER_CAUSES}") from None


def decoded(pieces: Iterable[bytes], encoding: str, name: str) -> Iterator[str]:
    """Decodes a byte stream piece by piece, and drops the byte-order mark."""
    with _decoding_errors(name, encoding):
        b"\0\0\0\0".decode(encoding, "replace")  # unlike the next line, this rejects codecs such as base64
        decoder = codecs.getincrementaldecoder(encoding)()
    lines = characters = nuls = size = 0
    for piece in itertools.chain(pieces, [None]):
        if not size and codecs.lookup(encoding).name == "utf-16" and (piece or b"")[:2] not in UTF16_BOMS:
            decoder = codecs.getincrementaldecoder("utf-16-le")()  # the same default as bytes.decode
        size += len(piece or b"")
        with _decoding_errors(name, encoding, lines, size):
            text = decoder.decode(piece or b"", final=piece is None)
        characters += len(text)
        lines += text.count("\n")
        nuls += text.count("\0")
        if nuls > 1 and nuls > MAX_NUL_FRACTION * characters:
            raise ValueError(
                f"{name} is full of NUL characters, so it is hardly {encoding} text. If it is UTF-16 without a "
                f"byte-order mark, give --encoding utf-16-le or utf-16-be. {OTHER_CAUSES}"
            )
        yield text.removeprefix("\ufeff") if characters == len(text) else text


def stream_lines(pieces: Iterable[bytes], encoding: str, name: str) -> Iterator[list[str]]:
    """Yields the lines that each piece completes, without their line endings."""
    pending: list[str] = []
    has_line_feeds = False
    for text in decoded(pieces, encoding, name):
        *lines, rest = text.split("\n")
        if lines:
            lines[0] = "".join([*pending, lines[0]])
            if not has_line_feeds and lines[0].rstrip("\r").count("\r") > 1:
                raise ValueError(f"{name} ends some lines with a carriage return alone, and others with a line feed")
            has_line_feeds = True
            pending.clear()
            yield [line.removesuffix("\r") for line in lines]
        pending.append(rest)
    if last := "".join(pending):
        last = last.removesuffix("\r")
        yield [last] if has_line_feeds else last.split("\r")


def iter_lines(path: StrPath, encoding: str) -> Iterator[str]:
    with Path(path).open("rb") as file:
        for lines in stream_lines(iter(partial(file.read, BYTES_AT_ONCE), b""), encoding, str(path)):
            yield from lines


def read_lines(path: StrPath, encoding: str = "utf-8") -> list[str]:
    """Read a text file as a list of lines.

    A line ends with LF or CRLF. In a file that has no LF, a line ends with CR.

    Parameters
    ----------
    path : str or path
    encoding : str, default "utf-8"

    Returns
    -------
    list of str
        The lines, including blank ones, without their line endings or a byte-order mark.

    Raises
    ------
    ValueError
        If the file is not text in this encoding, or is full of NUL characters. Also if several lines that end with CR
        come before the first LF.
    """
    return list(iter_lines(path, encoding))


def read_parallel(source: StrPath, target: StrPath, encoding: str = "utf-8") -> tuple[list[str], list[str]]:
    """Read two text files in which line i of one corresponds to line i of the other.

    Each is read as by `read_lines`. Extra blank lines at the end of the longer file are dropped.

    Parameters
    ----------
    source, target : str or path
    encoding : str, default "utf-8"
        The encoding of both files.

    Returns
    -------
    sources, targets : list of str
        Two lists of the same length.

    Raises
    ------
    ValueError
        If the numbers of lines differ in any other way.
    """
    sources, targets = read_lines(source, encoding), read_lines(target, encoding)
    count = min(len(sources), len(targets))
    if any(line.strip() for line in sources[count:] + targets[count:]):
        raise ValueError(f"{source} has {len(sources):,} lines but {target} has {len(targets):,}; they must pair up")
    return sources[:count], targets[:count]


def printable(text: str) -> str:
    """Escapes control characters, so that a terminal shows the text as it is, on one line."""
    return UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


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
