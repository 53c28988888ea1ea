"""Recordings as people have them, by way of soundfile, and of SciPy for another rate. They come a block at a time."""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.extras import require
from fastseq.files import StrPath

SPEECH_RATE = 16_000  # samples a second
LOWEST_RATE = 1000
HIGHEST_RATE = 768_000
BLOCK_VALUES = 1 << 18  # over all the channels
FILTER_REACH = 10  # of resample_poly's, in samples at the lower rate
LOUDEST = 100  # times full scale
LARGEST_TAG = 4096  # bytes, in a small file
SUFFIXES = ".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".au", ".caf"
UNREADABLE = (".m4a",)  # and so named in an error, not passed over


class Recording(NamedTuple):
    blocks: Iterator[Array]  # of one channel, in float32
    seconds: float


def _checked_rate(name: str, rate: int) -> int:
    return checks.whole_number(name, rate, LOWEST_RATE, HIGHEST_RATE)


def _one_channel(samples: Array, name: object) -> Array:
    """(frames, channels) -> (frames,)"""
    if not (np.abs(samples) <= LOUDEST).all():
        raise ValueError(f"{name} holds samples that are NaN, or far outside -1 to 1")
    return samples.mean(axis=1, dtype=np.float32)


def resampled(blocks: Iterable[Array], old_rate: int, new_rate: int) -> Iterator[Array]:
    """Together, they are what resampling the whole would give: each stretch is filtered with a margin on both sides."""
    if old_rate == new_rate:
        yield from blocks
        return
    resample_poly = require("scipy.signal").resample_poly
    up = new_rate // math.gcd(old_rate, new_rate)
    down = old_rate // math.gcd(old_rate, new_rate)
    # In periods, which are `down` old samples or `up` new ones:
    margin = FILTER_REACH // min(up, down) + 1
    given = 0  # how many of those that are held have gone out already
    held = np.empty(0, np.float32)
    for block in blocks:
        held = np.concatenate([held, block])
        ready = len(held) // down - margin
        if ready > 2 * margin:
            yield resample_poly(held, up, down)[given * up : ready * up]
            held = held[(ready - margin) * down :]
            given = margin
    if len(held):
        yield resample_poly(held, up, down)[given * up :]


def _blocks_of(sound: Any, file: BinaryIO, path: StrPath) -> Iterator[Array]:
    frames = 0
    try:
        while len(block := sound.read(BLOCK_VALUES // sound.channels, "float32", always_2d=True)):
            frames += len(block)
            yield _one_channel(block, path)
    except require("soundfile").LibsndfileError as error:
        raise ValueError(f"{path} is damaged after {frames / sound.samplerate:,.0f} s: {error.error_string}") from None
    # libsndfile stops at the length in the header, or at its own guess. What is left over may be only a tag.
    size = os.fstat(file.fileno()).st_size
    may_go_on = size and (sound.format in ("MP3", "OGG") or not frames)
    if may_go_on and size - os.lseek(file.fileno(), 0, os.SEEK_CUR) > max(LARGEST_TAG, size // 20):
        raise ValueError(
            f"only the first {frames / sound.samplerate:,.0f} s of {path} can be read, as when files were joined or a "
            "header was never finished; convert it with a program such as ffmpeg"
        )


@contextmanager
def opened_recording(path: StrPath, rate: int) -> Iterator[Recording]:
    soundfile = require("soundfile")
    with Path(path).open("rb") as file:
        try:
            sound = soundfile.SoundFile(file.fileno(), closefd=False)
        except soundfile.LibsndfileError as error:
            formats = "such as WAV, FLAC, MP3 or Ogg"
            raise ValueError(f"{path} cannot be read as a recording, {formats}: {error.error_string}") from None
        with sound:
            sound.seekable = lambda: False  # or it seeks after each read, which a FLAC of unknown length cannot
            old_rate = _checked_rate(f"the rate of {path}", sound.samplerate)
            seconds = sound.frames / old_rate if sound.frames < 1 << 60 else math.inf
            yield Recording(resampled(_blocks_of(sound, file, path), old_rate, rate), seconds)


def recording_of(samples: ArrayLike, old_rate: int, rate: int) -> Recording:
    """From floats of full scale 1, (frames,) or (frames, channels)."""
    values = checks.array("samples", samples)
    if values.dtype.kind != "f" or not (values.ndim == 1 or (values.ndim == 2 and 0 < values.shape[1] <= 64)):
        wanted = "floats from -1 to 1, (frames,) or (frames, channels)"
        raise ValueError(f"samples must be {wanted}, not {values.dtype} {values.shape}")
    values = values[:, None] if values.ndim == 1 else values
    step = BLOCK_VALUES // values.shape[1]
    blocks = (_one_channel(values[start : start + step], "samples") for start in range(0, len(values), step))
    return Recording(resampled(blocks, _checked_rate("rate", old_rate), rate), len(values) / old_rate)


def read_audio(path: StrPath, rate: int = SPEECH_RATE) -> Array:
    """A sound file's samples at `rate` a second, as the mean of its channels -> float32 (frames,), of full scale 1"""
    with opened_recording(path, _checked_rate("rate", rate)) as recording:
        return np.concatenate([np.empty(0, np.float32), *recording.blocks])
