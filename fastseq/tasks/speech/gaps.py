"""Finds the speech that a pass of the model has missed: the sounds that none of its phrases covers."""

from itertools import pairwise

import numpy as np

from fastseq.data.audio import SPEECH_RATE
from fastseq.tasks.speech.chunks import CELL, Chunk
from fastseq.tasks.speech.decoding import Decoded

LEAST_PROGRESS = SPEECH_RATE // 2  # every phrase counts as at least this long, so that the passes come to an end
TIME_ERROR = SPEECH_RATE  # a sound that runs on from a phrase for up to this many samples belongs to that phrase
LONGEST_PAUSE = 5 * SPEECH_RATE // 2
FEWEST_MISSED_CELLS = 3  # less sound than this is no word


def _missed_part(chunk: Chunk, start: int, end: int) -> Chunk | None:
    """Returns a gap between phrases, if it holds a sound of its own."""
    sounds = chunk.sounds_between(start, end)
    runs = [run for run in np.split(sounds, np.flatnonzero(np.diff(sounds) > 2 * CELL) + 1) if len(run)]
    follows_phrase = bool(runs) and chunk.start < start and runs[0][0] < start + 2 * CELL
    meets_phrase = bool(runs) and end < chunk.end and runs[-1][-1] > end - 3 * CELL
    if follows_phrase and runs[0][-1] < start + TIME_ERROR:
        start = int(runs.pop(0)[-1]) + CELL
    if meets_phrase and runs and runs[-1][0] >= end - TIME_ERROR:
        end = int(runs.pop()[0])
    if sum(map(len, runs)) < FEWEST_MISSED_CELLS:
        return None
    # Where there is silence to spare, this keeps clear of the phrases' faint edges.
    start = np.clip(runs[0][0] - CELL, start, start + 2 * CELL)
    end = np.clip(runs[-1][-1] + 2 * CELL, end - 2 * CELL, end)
    return chunk.part(int(start), int(end))


def _is_pause(start: int, end: int, decoded: Decoded) -> bool:
    """Whether a gap is short, and within the model's timestamps. A sound there is only the background."""
    inside = sum(max(min(end, phrase.end) - max(start, phrase.start), 0) for phrase in decoded.phrases)
    return end - start <= LONGEST_PAUSE and end - start - inside < TIME_ERROR // 2


def missed_parts(decoded: Decoded, covered: list[tuple[int, int]]) -> list[Chunk]:
    """Returns the parts of the chunk that need another pass, given the spans that are done, in order."""
    chunk = decoded.chunk
    spans = [(min(start, chunk.end - LEAST_PROGRESS), max(end, start + LEAST_PROGRESS)) for start, end in covered]
    neighbours = pairwise([(chunk.start, chunk.start), *spans, (chunk.end, chunk.end)])
    gaps = [(start, end) for (_, start), (end, _) in neighbours if not _is_pause(start, end, decoded)]
    return [part for gap in gaps if (part := _missed_part(chunk, *gap))]
