"""Tells from a file's own headers whether it is whole. FFmpeg reads some files as if they were, when they are not."""

import os
import struct
from enum import Enum
from typing import BinaryIO

# By the first four bytes of a WAV or an AIFF: the layout of a chunk's header, and the chunk that holds the samples.
CHUNKED = {b"RIFF": ("<4sI", b"data"), b"FORM": (">4sI", b"SSND")}
PLACEHOLDERS = range(0x7F00_0000, 0x8000_0001), range(0xFFFF_0000, 1 << 32)  # sizes that a writer to a pipe leaves
TAGS = b"ID3", b"TAG", b"APETAGEX", b"LYRICS"  # how the metadata that taggers append begins
MOST_CHUNKS = 1000
LONGEST_OGG_PAGE = 65_307  # bytes
LAST_OGG_PAGE = 4  # a bit of a page's flags


class Length(Enum):
    UNREMARKABLE = "nothing is known to be wrong"
    OPEN = "the samples go on to the end of the file, whatever the header says"
    CUT = "the file ends early"
    OVERRUN = "more audio follows, which cannot be read"


def _chunked_length(file: BinaryIO, magic: bytes, file_size: int) -> Length:
    layout, wanted = CHUNKED[magic]
    file.seek(12)
    for _ in range(MOST_CHUNKS):
        name, size = struct.unpack(layout, file.read(8).ljust(8, b"\0"))
        end = file.tell() + size
        file.seek(end + size % 2)
        if name == wanted:
            break
    else:
        return Length.UNREMARKABLE
    if end > file_size:
        return Length.OPEN if any(size in sizes for sizes in PLACEHOLDERS) else Length.CUT
    following = file.read(8)
    if len(following) < 8 or following.startswith(TAGS):
        return Length.UNREMARKABLE
    name, size = struct.unpack(layout, following)
    if name == magic:
        return Length.OVERRUN
    if name.isascii() and name.decode().isprintable() and file.tell() + size <= file_size + 1:
        return Length.UNREMARKABLE  # a chunk of metadata
    # The recorder stopped before it could write the length. FFmpeg can ignore that of a WAV, but not of an AIFF.
    return Length.OPEN if magic == b"RIFF" else Length.OVERRUN


def _ogg_length(file: BinaryIO, file_size: int) -> Length:
    file.seek(max(file_size - LONGEST_OGG_PAGE, 0))
    _, found, page = file.read().rpartition(b"OggS\0")
    if not found:
        return Length.UNREMARKABLE
    page = page.ljust(22, b"\0")
    parts = page[21]  # after the header come the number of parts, their sizes, and the parts
    is_whole = len(page) >= 22 + parts + sum(page[22 : 22 + parts])
    return Length.UNREMARKABLE if is_whole and page[0] & LAST_OGG_PAGE else Length.CUT


def _mp4_length(file: BinaryIO, file_size: int) -> Length:
    """FFmpeg reads only the first of several MP4 files that were joined. Each begins with a box named ftyp."""
    position = 0
    for _ in range(MOST_CHUNKS):
        file.seek(position)
        size, name, long_size = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\0"))
        if name == b"ftyp" and position:
            return Length.OVERRUN
        size = long_size if size == 1 else size
        position += size
        if size < 8 or position >= file_size:
            break
    return Length.UNREMARKABLE


def length_of(file: BinaryIO) -> Length:
    """Leaves the file at its start."""
    if not file.seekable():
        return Length.OPEN
    file_size = file.seek(0, os.SEEK_END)
    file.seek(0)
    magic = file.read(4)
    length = Length.UNREMARKABLE
    if magic in CHUNKED:
        length = _chunked_length(file, magic, file_size)
    elif magic == b"OggS":
        length = _ogg_length(file, file_size)
    elif file.read(4) == b"ftyp":
        length = _mp4_length(file, file_size)
    file.seek(0)
    return length
