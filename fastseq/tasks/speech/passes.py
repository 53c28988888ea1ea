"""Moves through a recording by Whisper's timestamps. Whatever one pass of the model leaves out goes to a later one."""

import re
from collections.abc import Callable, Iterator
from itertools import chain, groupby, islice
from typing import NamedTuple

import numpy as np

from fastseq.backends.contract import Array
from fastseq.data.audio import SPEECH_RATE
from fastseq.models.whisper import Whisper
from fastseq.notices import notify
from fastseq.tasks.speech.alignment import SLACK, own_heads, split_at_pauses, with_words
from fastseq.tasks.speech.chunks import Chunk
from fastseq.tasks.speech.decoding import Decoded, Phrase, decode, encode
from fastseq.tasks.speech.gaps import missed_parts
from fastseq.tasks.speech.rules import LanguageTracker, Options
from fastseq.tasks.speech.segments import Segment, Word
from fastseq.tasks.speech.special_tokens import STEP, SpecialTokens
from fastseq.tokenizer.tokenizer import Tokenizer

BATCH_SIZES = 4, 10  # chunks that are decoded together. 16 is a tenth faster, but takes a third more memory.
BATCH_BYTES = 300e6  # within that range, the keys and values of the cross-attention may take this much
SHORTEST_HALVED = 4 * SPEECH_RATE
SHORTEST_FOREIGN = 2 * SPEECH_RATE  # the language of less cannot be told
NO_SPEECH_THRESHOLD = 0.6  # above this probability of no speech, a low-confidence text is dropped
LOG_PROB_THRESHOLD = -1.0  # a text has low confidence unless its mean log-probability is above this
FEW_TOKENS = 6  # as in "Thank you.", which is the usual invention
DOUBTFUL_LOG_PROB = -0.7  # below this, a phrase may be invented for a noise, or be spoken in another language
MOST_CHARACTERS_A_SECOND = 80  # three times as fast as fast speech
SHORTEST_TIMED = 0.1  # seconds. A short word may be aligned with less.
DESCRIPTIONS = re.compile(r"(?:\[[^]]*]|\([^)]*\)|\*[^*]*\*|[♪♫\s.])+")  # such as "[Music]" or "(applause)"
OF_SPEECH = re.compile("speak|foreign|language|inaudible", re.IGNORECASE)


class Pending(NamedTuple):
    chunk: Chunk
    tracker: LanguageTracker


def _is_doubtful(phrase: Phrase) -> bool:
    return bool(np.mean(phrase.log_probs) < DOUBTFUL_LOG_PROB)


def _can_be_spoken(segment: Segment) -> bool:
    """A sentence that is aligned with almost no time is invented, or is heard again by the pass over the gap."""
    seconds = max(segment.end - segment.start, SHORTEST_TIMED)
    is_too_fast = len(segment.text) > MOST_CHARACTERS_A_SECOND * seconds
    notify(is_too_fast, "phrase", "left out, since no sound goes with it", f"at {segment.start:,.1f} s")
    return not is_too_fast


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
        self._again: list[Pending] = []  # the parts that need another pass

    def segments(self, chunks: Iterator[Chunk], report: Callable[[float], None]) -> Iterator[Segment]:
        """Yields the segments in order. `report` is told how many seconds are done."""
        fresh = (Pending(part, self._tracker) for chunk in chunks for part in chunk.without_silence())
        held: list[Segment] = []
        while batch := self._next_batch(fresh):
            report(batch[0].chunk.start / SPEECH_RATE)
            held = sorted([*held, *self._transcribe(batch)], key=lambda segment: segment.start)
            unfinished = min((chunk.start / SPEECH_RATE for chunk, _ in self._again), default=np.inf)
            yield from (segment for segment in held if segment.start < unfinished)
            held = [segment for segment in held if segment.start >= unfinished]

    def _next_batch(self, fresh: Iterator[Pending]) -> list[Pending]:
        self._again.sort(key=lambda pending: pending.chunk.start)
        batch = list(islice(chain(self._again, fresh), self._batch_size))
        del self._again[: self._batch_size]
        return batch

    def _try_again(self, chunks: list[Chunk], decoded: Decoded) -> None:
        """The parts start from the language of the chunk that they are from, since the recording has moved on."""
        parts = (part for chunk in chunks for part in chunk.without_silence())
        self._again += [Pending(part, LanguageTracker(decoded.rules.language)) for part in parts]

    def _transcribe(self, batch: list[Pending]) -> Iterator[Segment]:
        chunks, trackers = zip(*batch, strict=True)
        encoded = [encode(self._model, chunk) for chunk in chunks]
        for decoded in decode(self._model, self._special, chunks, encoded, self._options, trackers):
            if not decoded.phrases or self._is_no_speech(decoded):
                continue
            if not decoded.ended and len(decoded.chunk.samples) >= SHORTEST_HALVED:
                self._try_again(decoded.chunk.halves(), decoded)
                continue
            place = f"at {decoded.chunk.start / SPEECH_RATE:,.1f} s"
            notify(not decoded.ended, "segment", "stopped at the length limit, and may repeat itself", place)
            segments = (self._segment(phrase, decoded.rules.language) for phrase in self._trusted(decoded))
            yield from (segment for segment in segments if segment.text and _can_be_spoken(segment))

    def _is_no_speech(self, decoded: Decoded) -> bool:
        """Whisper's own test also rejects speech that is merely hard, so it decides only about a few words."""
        is_unlikely = decoded.rules.no_speech > NO_SPEECH_THRESHOLD and np.mean(decoded.log_probs) <= LOG_PROB_THRESHOLD
        if is_unlikely and sum(len(phrase.ids) for phrase in decoded.phrases) <= FEW_TOKENS:
            return True
        return not decoded.ended and self._is_noise(decoded.chunk, decoded)

    def _described(self, chunk: Chunk, encoded: Array) -> Decoded:
        options = Options("en", translate=False, timestamps=False, describes=True)
        (described,) = decode(self._model, self._special, [chunk], [encoded], options, [LanguageTracker()])
        return described

    def _is_noise(self, part: Chunk, decoded: Decoded) -> bool:
        """A second opinion. In English, and free to write brackets, Whisper names a noise and invents no words."""
        times = decoded.chunk.start + STEP * np.arange(len(decoded.encoded))
        is_part_or_padding = ((part.start - STEP <= times) & (times <= part.end)) | (times >= decoded.chunk.end)
        described = self._described(part, decoded.encoded[np.flatnonzero(is_part_or_padding)])
        text = self._tokenizer.decode([token for phrase in described.phrases for token in phrase.ids])
        is_noise = bool(DESCRIPTIONS.fullmatch(text)) and not OF_SPEECH.search(text)
        notify(is_noise, "sound", "taken for music or noise, and left out", f"at {part.start / SPEECH_RATE:,.1f} s")
        return is_noise

    def _is_foreign(self, part: Chunk, decoded: Decoded) -> bool:
        """Whether it is in another language than the rest of its chunk. To tell that, it must be encoded alone."""
        if self._options.language or not self._special.languages:
            return False
        if not SHORTEST_FOREIGN <= len(part.samples) <= len(decoded.chunk.samples) - SHORTEST_FOREIGN:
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
        self._try_again(missed_parts(decoded, covered) if covered else [], decoded)
        return kept

    def _is_rejected(self, part: Chunk, decoded: Decoded) -> bool:
        if self._is_noise(part, decoded):
            return True
        if is_foreign := self._is_foreign(part, decoded):
            self._try_again([part], decoded)
        return is_foreign

    def _segment(self, phrase: Phrase, language: str) -> Segment:
        text = " ".join(self._tokenizer.decode(phrase.ids).split())
        words = [Word(word.start / SPEECH_RATE, word.end / SPEECH_RATE, word.text) for word in phrase.words]
        times = phrase.start / SPEECH_RATE, phrase.end / SPEECH_RATE
        return Segment(*times, text, language, tuple(words) if self._options.words else ())
