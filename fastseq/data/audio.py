"""Turns a file or an array into blocks of mono samples at one sample rate."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.data.audio_files import AudioFile, Piece, open_audio_file
from fastseq.extras import require
from fastseq.files import StrPath

SPEECH_RATE = 16_000  # the sample rate of speech models, in Hz
MIN_SAMPLE_RATE = 1000
MAX_SAMPLE_RATE = 768_000
BLOCK_VALUES = 1 << 18  # values per block, over all channels
MAX_AMPLITUDE = 100  # as a multiple of full scale
INVERTED = -0.5  # a channel is inverted if its correlation with those before it is below this
SUFFIXES = (
    *(".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".aifc", ".au", ".caf", ".w64", ".wv"),
    *(".m4a", ".m4b", ".aac", ".ac3", ".amr", ".wma", ".mka", ".weba", ".mp2", ".mpga"),
    *(".mp4", ".m4v", ".mov", ".3gp", ".webm", ".mkv", ".avi", ".wmv", ".flv", ".ogv", ".mpg", ".mpeg", ".m2ts"),
    *(".mts", ".ts"),
)


class AudioStream(NamedTuple):
    blocks: Iterator[Array]  # mono float32 samples
    seconds: float


def _checked_rate(name: str, rate: int) -> int:
    return checks.whole_number(name, rate, MIN_SAMPLE_RATE, MAX_SAMPLE_RATE)


def _to_mono(samples: Array, name: object) -> Array:
    """Averages samples (frames, channels). An inverted channel is turned back first, or it would cancel the others."""
    if not (np.abs(samples) <= MAX_AMPLITUDE).all():
        raise ValueError(f"{name} holds samples that are NaN, or far outside -1 to 1")
    total, *others = np.array(samples.T, np.float32, order="C")
    for channel in others:
        is_inverted = (total * channel).sum() < INVERTED * np.sqrt((total**2).sum() * (channel**2).sum())
        total += -channel if is_inverted else channel
    return total / samples.shape[1]


def resampled(blocks: Iterable[Array], old_rate: int, new_rate: int) -> Iterator[Array]:
    if old_rate == new_rate:
        yield from blocks
        return
    av = require("av")
    resampler = av.AudioResampler(rate=new_rate)
    for block in blocks:
        frame = av.AudioFrame.from_ndarray(block[None], "flt", "mono")
        frame.sample_rate = old_rate
        yield from (out.to_ndarray()[0] for out in resampler.resample(frame))
    yield from (out.to_ndarray()[0] for out in resampler.resample(None))  # what its filter still holds


def _joined(pieces: Iterable[Piece]) -> Iterator[Array]:
    held: list[Array] = []
    values = 0
    for piece in pieces:
        held.append(piece.samples)
        values += piece.samples.size
        if values >= BLOCK_VALUES:
            yield np.concatenate(held)
            held = []
            values = 0
    if values:
        yield np.concatenate(held)


def _blocks_of(file: AudioFile, path: StrPath, rate: int) -> Iterator[Array]:
    for (old_rate, _), pieces in groupby(file.pieces(), lambda piece: (piece.rate, piece.samples.shape[1])):
        blocks = (_to_mono(block, path) for block in _joined(pieces))
        yield from resampled(blocks, _checked_rate(f"the sample rate of {path}", old_rate), rate)
    file.check_whole()


@contextmanager
def open_audio(path: StrPath, rate: int) -> Iterator[AudioStream]:
    """Its blocks hold all that can be read. If some is missing, a `ValueError` follows the last one."""
    with open_audio_file(path) as file:
        yield AudioStream(_blocks_of(file, path, rate), file.seconds)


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
    """Read the sound of an audio or video file, as mono samples at a given sample rate.

    The channels are averaged, after any inverted one is turned back. This function needs the ``audio`` extra.

    Parameters
    ----------
    path : str or path
        A local file such as WAV, FLAC, MP3, Ogg, M4A, MP4 or WebM, sampled at 1 to 768 kHz.
    rate : int, default 16000
        The sample rate to convert to, in Hz.

    Returns
    -------
    float32 array of shape (samples,)
        Full scale is -1 to 1.

    Raises
    ------
    ValueError
        If the file has no sound, is a playlist, is damaged, or is cut short.

    See Also
    --------
    log_mel : Turns the samples into Whisper's input features.
    """
    with open_audio(path, _checked_rate("rate", rate)) as stream:
        return np.concatenate([np.empty(0, np.float32), *stream.blocks])
