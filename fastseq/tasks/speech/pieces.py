"""Cuts a recording into pieces that a model can hear whole. The cuts fall in pauses, so no word is split."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fastseq.backends.contract import Array
from fastseq.data.mel import HOP, log_mel

PAUSES = 5, 15, 40  # lengths in hops. A cut goes where all three are quiet, and so to the longest pause.
SILENT = 1e-4  # of full scale: three steps of a 16-bit file
CELL_BANDS = 8  # of the features, by
CELL_FRAMES = 10  # frames: enough to even out a hiss, and too few to blur a syllable
STEADY = 6 / 40  # 6 dB, in the features' units


class Piece(NamedTuple):
    start: int  # in samples
    samples: Array

    @property
    def end(self) -> int:
        return self.start + len(self.samples)

    def is_silent(self) -> bool:
        """Or steady, as a hiss or a hum is, to which a model would put words. Speech rises and falls."""
        cells = len(self.samples) // HOP // CELL_FRAMES
        if cells < 2 or np.ptp(self.samples) < 2 * SILENT:
            return True
        features = log_mel(self.samples[: cells * CELL_FRAMES * HOP], 10 * CELL_BANDS, cells * CELL_FRAMES)
        levels = features.reshape(-1, CELL_BANDS, cells, CELL_FRAMES).mean(axis=(1, 3))
        return bool((levels.max(axis=1) - np.quantile(levels, 0.25, axis=1) < STEADY).all())

    def cut(self, earliest: int, latest: int) -> "list[Piece]":
        """In two, at the quietest place between those samples."""
        hops = self.samples[: (latest // HOP + max(PAUSES)) * HOP]
        power = hops[: len(hops) // HOP * HOP].reshape(-1, HOP).var(axis=1, dtype=np.float64)
        power = np.pad(power, max(PAUSES), "edge")
        loudness = sum(np.sqrt(np.convolve(power, np.full(n, 1 / n), "same")) for n in PAUSES)
        first = max(earliest // HOP, 1)
        candidates = np.asarray(loudness)[max(PAUSES) :][first : latest // HOP + 1]
        place = HOP * (first + len(candidates) - 1 - int(candidates[::-1].argmin()))  # of equals, the last
        return [Piece(self.start, self.samples[:place]), Piece(self.start + place, self.samples[place:])]

    def halves(self) -> "list[Piece]":
        return self.cut(len(self.samples) // 3, 2 * len(self.samples) // 3)


def pieces_of(blocks: Iterable[Array], longest: int) -> Iterator[Piece]:
    """Each has up to `longest` samples, and all but the last have over half as many. Together they are the whole."""
    held = Piece(0, np.empty(0, np.float32))
    for block in blocks:
        held = Piece(held.start, np.concatenate([held.samples, block]))
        while len(held.samples) > longest:
            piece, held = held.cut(longest // 2, longest)
            yield piece
    if len(held.samples):
        yield held
