"""Recordings as people have them, by way of soundfile, and of SciPy for another rate. They come a block at a time."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.extras import require
from fastseq.files import StrPath

SPEECH_RATE = 16_000  # samples a second
LOWEST_RATE = 1000
HIGHEST_RATE = 768_000
BLOCK_VALUES = 1 << 20  # over all the channels
FILTER_REACH = 10  # of resample_poly's, in samples at the lower rate
LOUDEST = 1e6  # times full scale
SUFFIXES = ".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".au", ".caf", ".m4a"


class Recording(NamedTuple):
    blocks: Iterator[Array]  # of one channel, in float32
    seconds: float


def _checked_rate(name: str, rate: int) -> int:
    return checks.whole_number(name, rate, LOWEST_RATE, HIGHEST_RATE)


def _one_channel(samples: Array, name: object) -> Array:
    """(frames, channels) -> (frames,)"""
    if not (np.abs(samples) <= LOUDEST).all():
        raise ValueError(f"{name} holds samples that are NaN, or far past full scale")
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


@contextmanager
def opened_recording(path: StrPath, rate: int) -> Iterator[Recording]:
    soundfile = require("soundfile")

    def blocks(sound: Any) -> Iterator[Array]:
        while len(block := sound.read(BLOCK_VALUES // sound.channels, "float32", always_2d=True)):
            yield _one_channel(block, path)

    try:
        with Path(path).open("rb") as file, soundfile.SoundFile(file.fileno(), closefd=False) as sound:
            old_rate = _checked_rate(f"the rate of {path}", sound.samplerate)
            yield Recording(resampled(blocks(sound), old_rate, rate), sound.frames / old_rate)
    except soundfile.LibsndfileError as error:
        advice = "WAV, FLAC, MP3 and Ogg are among the formats that can"
        raise ValueError(f"{path} cannot be read as a recording: {error.error_string.rstrip('.')}; {advice}") from None


def recording_of(samples: ArrayLike, old_rate: int, rate: int) -> Recording:
    """From floats of full scale 1, (frames,) or (frames, channels)."""
    values = checks.array("samples", samples)
    values = values[:, None] if values.ndim == 1 else values
    if values.dtype.kind != "f" or values.ndim != 2 or not 0 < values.shape[1] <= 64:
        raise ValueError(f"samples must be floats, (frames,) or (frames, channels), not {values.dtype} {values.shape}")
    step = BLOCK_VALUES // values.shape[1]
    blocks = (_one_channel(values[start : start + step], "samples") for start in range(0, len(values), step))
    return Recording(resampled(blocks, _checked_rate("rate", old_rate), rate), len(values) / old_rate)


def read_audio(path: StrPath, rate: int = SPEECH_RATE) -> Array:
    """A sound file's samples at `rate` a second, as the mean of its channels -> float32 (frames,), of full scale 1"""
    with opened_recording(path, _checked_rate("rate", rate)) as recording:
        return np.concatenate([np.empty(0, np.float32), *recording.blocks])
