"""Reads audio files block by block with soundfile, and resamples them with SciPy."""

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

SPEECH_RATE = 16_000  # the sample rate of speech models, in Hz
MIN_SAMPLE_RATE = 1000
MAX_SAMPLE_RATE = 768_000
BLOCK_VALUES = 1 << 18  # values per block, over all channels
FILTER_HALF_WIDTH = 10  # the half-width of resample_poly's filter, in samples at the lower rate
MAX_AMPLITUDE = 100  # as a multiple of full scale
MAX_TAG_BYTES = 4096  # trailing bytes of a small file that may be a metadata tag
SUFFIXES = ".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".au", ".caf"
UNREADABLE = (".m4a",)  # these get an error message instead of being skipped


class AudioStream(NamedTuple):
    blocks: Iterator[Array]  # mono float32 samples
    seconds: float


def _checked_rate(name: str, rate: int) -> int:
    return checks.whole_number(name, rate, MIN_SAMPLE_RATE, MAX_SAMPLE_RATE)


def _to_mono(samples: Array, name: object) -> Array:
    """Averages samples of shape (frames, channels) over the channels."""
    if not (np.abs(samples) <= MAX_AMPLITUDE).all():
        raise ValueError(f"{name} holds samples that are NaN, or far outside -1 to 1")
    return samples.mean(axis=1, dtype=np.float32)


def resampled(blocks: Iterable[Array], old_rate: int, new_rate: int) -> Iterator[Array]:
    """Resamples a stream. Each chunk is filtered with a margin on both sides, so the result equals one-shot output."""
    if old_rate == new_rate:
        yield from blocks
        return
    resample_poly = require("scipy.signal").resample_poly
    up = new_rate // math.gcd(old_rate, new_rate)
    down = old_rate // math.gcd(old_rate, new_rate)
    # `margin` and `emitted` count periods. One period is `down` input samples, or `up` output samples.
    margin = FILTER_HALF_WIDTH // min(up, down) + 1
    emitted = 0  # how many of the buffered periods have been yielded already
    buffered = np.empty(0, np.float32)
    for block in blocks:
        buffered = np.concatenate([buffered, block])
        ready = len(buffered) // down - margin
        if ready > 2 * margin:
            yield resample_poly(buffered, up, down)[emitted * up : ready * up]
            buffered = buffered[(ready - margin) * down :]
            emitted = margin
    if len(buffered):
        yield resample_poly(buffered, up, down)[emitted * up :]


def _blocks_of(reader: Any, file: BinaryIO, path: StrPath) -> Iterator[Array]:
    frames = 0
    try:
        while len(block := reader.read(BLOCK_VALUES // reader.channels, "float32", always_2d=True)):
            frames += len(block)
            yield _to_mono(block, path)
    except require("soundfile").LibsndfileError as error:
        raise ValueError(f"{path} is damaged after {frames / reader.samplerate:,.0f} s: {error.error_string}") from None
    # libsndfile stops at the length in the header, or at its own estimate. A short remainder may be just a tag.
    size = os.fstat(file.fileno()).st_size
    may_continue = size and (reader.format in ("MP3", "OGG") or not frames)
    if may_continue and size - os.lseek(file.fileno(), 0, os.SEEK_CUR) > max(MAX_TAG_BYTES, size // 20):
        raise ValueError(
            f"only the first {frames / reader.samplerate:,.0f} s of {path} can be read, as when files were joined or a "
            "header was never finished; convert it with a program such as ffmpeg"
        )


@contextmanager
def open_audio(path: StrPath, rate: int) -> Iterator[AudioStream]:
    soundfile = require("soundfile")
    with Path(path).open("rb") as file:
        try:
            reader = soundfile.SoundFile(file.fileno(), closefd=False)
        except soundfile.LibsndfileError as error:
            formats = "such as WAV, FLAC, MP3 or Ogg"
            raise ValueError(f"{path} cannot be read as audio, {formats}: {error.error_string}") from None
        with reader:
            # Otherwise it seeks after each read, which fails on a FLAC of unknown length.
            reader.seekable = lambda: False
            old_rate = _checked_rate(f"the sample rate of {path}", reader.samplerate)
            seconds = reader.frames / old_rate if reader.frames < 1 << 60 else math.inf
            yield AudioStream(resampled(_blocks_of(reader, file, path), old_rate, rate), seconds)


def audio_from_array(samples: ArrayLike, old_rate: int, rate: int) -> AudioStream:
    """Wraps an array of floats from -1 to 1, shaped (frames,) or (frames, channels)."""
    values = checks.array("samples", samples)
    if values.dtype.kind != "f" or not (values.ndim == 1 or (values.ndim == 2 and 0 < values.shape[1] <= 64)):
        wanted = "floats from -1 to 1, (frames,) or (frames, channels)"
        raise ValueError(f"samples must be {wanted}, not {values.dtype} {values.shape}")
    values = values[:, None] if values.ndim == 1 else values
    step = BLOCK_VALUES // values.shape[1]
    blocks = (_to_mono(values[start : start + step], "samples") for start in range(0, len(values), step))
    return AudioStream(resampled(blocks, _checked_rate("rate", old_rate), rate), len(values) / old_rate)


def read_audio(path: StrPath, rate: int = SPEECH_RATE) -> Array:
    """Read an audio file as mono samples at a given sample rate.

    The channels are averaged. This function needs the ``audio`` extra.

    Parameters
    ----------
    path : str or path
        A file that libsndfile can read, such as WAV, FLAC, MP3 or Ogg, sampled at 1 to 768 kHz. M4A is not supported.
    rate : int, default 16000
        The sample rate to convert to, in Hz.

    Returns
    -------
    float32 array of shape (samples,)
        Full scale is -1 to 1.

    Raises
    ------
    ValueError
        If the file is not audio, or cannot be read to its end.

    See Also
    --------
    log_mel : Turns the samples into Whisper's input features.
    """
    with open_audio(path, _checked_rate("rate", rate)) as stream:
        return np.concatenate([np.empty(0, np.float32), *stream.blocks])
