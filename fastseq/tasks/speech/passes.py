"""Moves through a recording by Whisper's timestamps. Whatever one pass of the model leaves out goes to a later one."""

import re
from collections.abc import Callable, Iterator
from itertools import chain, groupby, islice, pairwise

import numpy as np

from fastseq.backends.contract import Array
from fastseq.data.audio import SPEECH_RATE
from fastseq.models.whisper import Whisper
from fastseq.notices import notify
from fastseq.tasks.speech.alignment import SLACK, own_heads, split_at_pauses, with_words
from fastseq.tasks.speech.chunks import CELL, Chunk
from fastseq.tasks.speech.decoding import Decoded, Phrase, decode, encode
from fastseq.tasks.speech.rules import LanguageTracker, Options
from fastseq.tasks.speech.segments import Segment, Word
from fastseq.tasks.speech.special_tokens import STEP, SpecialTokens
from fastseq.tokenizer.tokenizer import Tokenizer

BATCH_SIZES = 4, 16  # the fewest and the most chunks that are decoded together
BATCH_BYTES = 300e6  # between those, the keys and values of the cross-attention may take this much
SHORTEST_HALVED = 4 * SPEECH_RATE
LEAST_PROGRESS = SPEECH_RATE // 2  # every phrase counts as at least this long, so that the passes come to an end
TIME_ERROR = SPEECH_RATE  # a sound that runs on from a phrase for up to this many samples belongs to that phrase
LONGEST_PAUSE = 5 * SPEECH_RATE // 2
FEWEST_MISSED_CELLS = 3  # less sound than this is no word
NO_SPEECH_THRESHOLD = 0.6  # above this probability of no speech, a low-confidence text is dropped
LOG_PROB_THRESHOLD = -1.0  # a text has low confidence unless its mean log-probability is above this
FEW_TOKENS = 6
DOUBTFUL_LOG_PROB = -0.7  # below this, a phrase may be invented for a noise, or be spoken in another language
DESCRIPTIONS = re.compile(r"(?:\[[^]]*]|\([^)]*\)|\*[^*]*\*|[♪♫\s.])+")  # such as "[Music]" or "(applause)"
OF_SPEECH = re.compile("speak|foreign|language|inaudible", re.IGNORECASE)


def missed_part(chunk: Chunk, start: int, end: int) -> Chunk | None:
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
    chunk = decoded.chunk
    spans = [(min(start, chunk.end - LEAST_PROGRESS), max(end, start + LEAST_PROGRESS)) for start, end in covered]
    neighbours = pairwise([(chunk.start, chunk.start), *spans, (chunk.end, chunk.end)])
    gaps = [(start, end) for (_, start), (end, _) in neighbours if not _is_pause(start, end, decoded)]
    return [part for gap in gaps if (part := missed_part(chunk, *gap))]


def _is_doubtful(phrase: Phrase) -> bool:
    return bool(np.mean(phrase.log_probs) < DOUBTFUL_LOG_PROB)


class Passes:
    """Transcribes one recording."""

    def __init__(self, model: Whisper, tokenizer: Tokenizer, special: SpecialTokens, options: Options) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._special = special
        self._options = options
        self._has_own_heads = bool(own_heads(model))
        chunk_bytes = 2 * len(model.decoder.blocks) * model.config.n_positions * model.config.d_model * 4
        self._batch_size = int(np.clip(BATCH_BYTES // chunk_bytes, *BATCH_SIZES))
        self._tracker = LanguageTracker()
        self._again: list[Chunk] = []  # the parts that need another pass

    def segments(self, chunks: Iterator[Chunk], report: Callable[[float], None]) -> Iterator[Segment]:
        """Yields the segments in order. `report` is told how many seconds are done."""
        fresh = (part for chunk in chunks for part in chunk.without_silence())
        held: list[Segment] = []
        while batch := self._next_batch(fresh):
            report(batch[0].start / SPEECH_RATE)
            held = sorted([*held, *self._transcribe(batch)], key=lambda segment: segment.start)
            unfinished = min((chunk.start / SPEECH_RATE for chunk in self._again), default=np.inf)
            yield from (segment for segment in held if segment.start < unfinished)
            held = [segment for segment in held if segment.start >= unfinished]

    def _next_batch(self, fresh: Iterator[Chunk]) -> list[Chunk]:
        self._again.sort(key=lambda chunk: chunk.start)
        batch = list(islice(chain(self._again, fresh), self._batch_size))
        del self._again[: self._batch_size]
        return batch

    def _try_again(self, chunks: list[Chunk]) -> None:
        self._again += [part for chunk in chunks for part in chunk.without_silence()]

    def _transcribe(self, chunks: list[Chunk]) -> Iterator[Segment]:
        encoded = [encode(self._model, chunk) for chunk in chunks]
        for decoded in decode(self._model, self._special, chunks, encoded, self._options, self._tracker):
            if not decoded.phrases or self._is_no_speech(decoded):
                continue
            if not decoded.ended and len(decoded.chunk.samples) >= SHORTEST_HALVED:
                self._try_again(decoded.chunk.halves())
                continue
            place = f"at {decoded.chunk.start / SPEECH_RATE:,.1f} s"
            notify(not decoded.ended, "segment", "stopped at the length limit, and may repeat itself", place)
            segments = (self._segment(phrase, decoded.rules.language) for phrase in self._trusted(decoded))
            yield from (segment for segment in segments if segment.text)

    def _is_no_speech(self, decoded: Decoded) -> bool:
        """Whisper's own test also rejects speech that is merely hard, so it decides only about a few words."""
        rules = decoded.rules
        is_unlikely = rules.no_speech > NO_SPEECH_THRESHOLD and np.mean(rules.log_probs) <= LOG_PROB_THRESHOLD
        if is_unlikely and sum(len(phrase.ids) for phrase in decoded.phrases) <= FEW_TOKENS:
            return True
        return not decoded.ended and self._is_noise(decoded.chunk, decoded)

    def _described(self, chunk: Chunk, encoded: Array) -> Decoded:
        options = Options("en", translate=False, timestamps=False, describes=True)
        (described,) = decode(self._model, self._special, [chunk], [encoded], options, self._tracker)
        return described

    def _is_noise(self, part: Chunk, decoded: Decoded) -> bool:
        """A second opinion. In English, and free to write brackets, Whisper names a noise and invents no words."""
        times = decoded.chunk.start + STEP * np.arange(len(decoded.encoded))
        is_part_or_padding = ((part.start <= times) & (times < part.end)) | (times >= decoded.chunk.end)
        described = self._described(part, decoded.encoded[np.flatnonzero(is_part_or_padding)])
        text = self._tokenizer.decode([token for phrase in described.phrases for token in phrase.ids])
        return bool(DESCRIPTIONS.fullmatch(text)) and not OF_SPEECH.search(text)

    def _is_foreign(self, part: Chunk, decoded: Decoded) -> bool:
        """Whether it is in another language than the rest of its chunk. To tell that, it must be encoded alone."""
        if self._options.language or not self._special.languages:
            return False
        if not 2 * TIME_ERROR <= len(part.samples) <= len(decoded.chunk.samples) - TIME_ERROR:
            return False
        detected = self._described(part, encode(self._model, part)).rules.sure_language
        return detected not in (None, decoded.rules.language)

    def _timed(self, decoded: Decoded) -> list[Phrase]:
        """The attention gives finer times than the timestamps, and shows what a phrase passes over.

        That needs heads which are known to follow the speech, and words in the spoken order.
        """
        options = self._options
        parts = self._model, self._tokenizer, self._special, decoded, options.translate
        if self._has_own_heads and not options.translate:
            return [sentence for phrase in with_words(*parts, SLACK) for sentence in split_at_pauses(phrase)]
        phrases = with_words(*parts, 0) if options.words else decoded.phrases
        spans = (decoded.chunk.tightened(phrase.start, phrase.end) for phrase in phrases)
        return [phrase._replace(start=start, end=end) for phrase, (start, end) in zip(phrases, spans, strict=True)]

    def _trusted(self, decoded: Decoded) -> list[Phrase]:
        """Returns the phrases to keep. What they miss, and what was spoken in another language, gets another pass."""
        chunk = decoded.chunk
        phrases = self._timed(decoded)
        kept: list[Phrase] = []
        covered: list[tuple[int, int]] = []
        for is_doubtful, places in groupby(range(len(phrases)), lambda i: _is_doubtful(phrases[i])):
            indices = list(places)
            group = [phrases[i] for i in indices]
            start = phrases[indices[0] - 1].end if indices[0] else chunk.start
            end = phrases[indices[-1] + 1].start if indices[-1] + 1 < len(phrases) else chunk.end
            if is_doubtful and self._is_rejected(chunk.part(start, end), decoded):
                covered.append((start, end))
            else:
                covered += [(phrase.start, phrase.end) for phrase in group]
                kept += group
        self._try_again(missed_parts(decoded, covered) if covered else [])
        return kept

    def _is_rejected(self, part: Chunk, decoded: Decoded) -> bool:
        if self._is_noise(part, decoded):
            return True
        if is_foreign := self._is_foreign(part, decoded):
            self._try_again([part])
        return is_foreign

    def _segment(self, phrase: Phrase, language: str) -> Segment:
        text = " ".join(self._tokenizer.decode(phrase.ids).split())
        words = [Word(word.start / SPEECH_RATE, word.end / SPEECH_RATE, word.text) for word in phrase.words]
        times = phrase.start / SPEECH_RATE, phrase.end / SPEECH_RATE
        return Segment(*times, text, language, tuple(words) if self._options.words else ())
