"""Finds the sound in a recording, and splits it into chunks that fit the model's input. The splits fall in pauses."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastseq.backends.contract import Array
from fastseq.data.audio import SPEECH_RATE
from fastseq.data.mel import HOP

PAUSES = 5, 15, 40  # window lengths in hops. A split goes where all three are quiet, which is the longest pause.
SILENT = 1e-4  # as a fraction of full scale: three quantisation steps of 16-bit audio
CELL = 10 * HOP  # samples whose level is measured together: enough to smooth out hiss, and too few to blur a syllable
BANDS = [1, 6, 11, 16, 23, 31, 41, 56]  # where each band of frequencies begins, in hundreds of hertz
RISE = 10 ** (6 / 10)  # a sound is 6 dB above its band's background level
FAINTEST = 10 ** (-45 / 10)  # and at most 45 dB below the chunk's loudest sound
BANG = 4  # cells. The loudest sound must last longer than this, so that a slammed door does not hide quiet speech.
LONG_SILENCE = 5 * SPEECH_RATE  # what follows one is a chunk of its own, which may be in another language
MARGIN = SPEECH_RATE // 2  # the silence that a chunk keeps around its sound


@dataclass(frozen=True)
class Chunk:
    """A part of a recording. All positions are in samples from the recording's start."""

    start: int
    samples: Array

    @property
    def end(self) -> int:
        return self.start + len(self.samples)

    def part(self, start: int, end: int) -> "Chunk":
        start = max(start, self.start)
        return Chunk(start, self.samples[start - self.start : end - self.start])

    @cached_property
    def sounds(self) -> Array:
        """Where each cell that holds a sound begins. Steady hiss or hum is none, since speech rises and falls."""
        cells = len(self.samples) // CELL
        if cells < 2 or np.ptp(self.samples) < 2 * SILENT:
            return np.empty(0, np.int64)
        hops = self.samples[: cells * CELL].reshape(-1, HOP)
        spectrum = np.fft.rfft((hops - hops.mean(axis=1, keepdims=True)) * np.hanning(HOP).astype(np.float32))
        power = (spectrum.real**2 + spectrum.imag**2).reshape(cells, CELL // HOP, -1).sum(axis=1)
        levels = np.add.reduceat(power, BANDS, axis=1)  # (cells, bands)
        background = np.quantile(levels, 0.1, axis=0, method="lower")
        loudest = np.sort(levels.max(axis=1))[max(cells - 1 - BANG, cells // 2)]
        is_sound = levels > np.maximum(RISE * background, FAINTEST * loudest)
        return self.start + CELL * np.flatnonzero(is_sound.any(axis=1))

    def sounds_between(self, start: int, end: int) -> Array:
        """Those of `sounds` whose middle is in this span."""
        return self.sounds[(start <= self.sounds + CELL // 2) & (self.sounds + CELL // 2 < end)]

    def tightened(self, start: int, end: int) -> tuple[int, int]:
        """Returns the span without the silence at its two ends."""
        sounds = self.sounds_between(start, end)
        if not len(sounds):
            return start, end
        return max(start, int(sounds[0])), min(end, int(sounds[-1]) + CELL)

    def without_silence(self) -> "list[Chunk]":
        """Returns the parts between any long silences, in which a model would invent words."""
        runs = np.split(self.sounds, np.flatnonzero(np.diff(self.sounds) > LONG_SILENCE) + 1)
        parts = [self.part(int(run[0]) - MARGIN, int(run[-1]) + CELL + MARGIN) for run in runs if len(run)]
        return [part for part in parts if len(part.sounds)]

    def cut(self, earliest: int, latest: int) -> "list[Chunk]":
        """Splits the chunk in two, at the quietest point between its samples `earliest` and `latest`."""
        hops = self.samples[: (latest // HOP + max(PAUSES)) * HOP]
        power = hops[: len(hops) // HOP * HOP].reshape(-1, HOP).var(axis=1, dtype=np.float64)
        power = np.pad(power, max(PAUSES), "edge")
        loudness = sum(np.sqrt(np.convolve(power, np.full(n, 1 / n), "same")) for n in PAUSES)
        first = max(earliest // HOP, 1)
        candidates = np.asarray(loudness)[max(PAUSES) :][first : latest // HOP + 1]
        place = HOP * (first + len(candidates) - 1 - int(candidates[::-1].argmin()))  # ties go to the last
        return [Chunk(self.start, self.samples[:place]), Chunk(self.start + place, self.samples[place:])]

    def halves(self) -> "list[Chunk]":
        return self.cut(len(self.samples) // 3, 2 * len(self.samples) // 3)


def split_into_chunks(blocks: Iterable[Array], longest: int) -> Iterator[Chunk]:
    """Yields all the audio in chunks of up to `longest` samples. All but the last are over half that long."""
    held = Chunk(0, np.empty(0, np.float32))
    for block in blocks:
        held = Chunk(held.start, np.concatenate([held.samples, block]))
        while len(held.samples) > longest:
            chunk, held = held.cut(longest // 2, longest)
            yield chunk
    if len(held.samples):
        yield held
