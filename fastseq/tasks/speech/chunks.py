"""Splits audio into chunks that fit the model's input. The splits fall in pauses, so no word is cut."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fastseq.backends.contract import Array
from fastseq.data.mel import HOP, log_mel

PAUSES = 5, 15, 40  # window lengths in hops. A split goes where all three are quiet, which is the longest pause.
SILENT = 1e-4  # as a fraction of full scale: three quantisation steps of 16-bit audio
CELL_BANDS = 8  # mel bands that are averaged into one cell
CELL_FRAMES = 10  # frames per cell: enough to smooth out hiss, and too few to blur a syllable
STEADY = 6 / 40  # 6 dB, in the units of the log-mel features


class Chunk(NamedTuple):
    start: int  # in samples
    samples: Array

    @property
    def end(self) -> int:
        return self.start + len(self.samples)

    def is_silent(self) -> bool:
        """Steady hiss or hum also counts, since a model would invent words for it. Speech rises and falls."""
        cells = len(self.samples) // HOP // CELL_FRAMES
        if cells < 2 or np.ptp(self.samples) < 2 * SILENT:
            return True
        features = log_mel(self.samples[: cells * CELL_FRAMES * HOP], 10 * CELL_BANDS, cells * CELL_FRAMES)
        levels = features.reshape(-1, CELL_BANDS, cells, CELL_FRAMES).mean(axis=(1, 3))
        return bool((levels.max(axis=1) - np.quantile(levels, 0.25, axis=1) < STEADY).all())

    def cut(self, earliest: int, latest: int) -> "list[Chunk]":
        """Splits the chunk in two, at the quietest point between the samples `earliest` and `latest`."""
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
