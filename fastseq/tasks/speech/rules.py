"""The logits processor that takes Whisper from its start token, through its language and task, to timed text."""

import math
from typing import NamedTuple

import numpy as np

from fastseq.backends.contract import Array
from fastseq.data.audio import SPEECH_RATE
from fastseq.generation.decoding import check_logits
from fastseq.layers.activation import softmax
from fastseq.tasks.speech.chunks import Chunk
from fastseq.tasks.speech.special_tokens import STEP, SpecialTokens

SHORTEST_PHRASE = SPEECH_RATE  # samples
SURE_OF_LANGUAGE = 0.8  # the probability from which a detected language may replace the one before


class Options(NamedTuple):
    language: str | None  # None to detect it
    translate: bool
    timestamps: bool
    words: bool = False
    beam_size: int = 1
    describes: bool = False  # whether the model may write descriptions such as "[music]", which are usually suppressed


class LanguageTracker:
    """A few words say little about their language. So a recording keeps its language until the model is sure."""

    def __init__(self, current: str | None = None) -> None:
        self._current = current

    def choose(self, likeliest: str, probability: float) -> str:
        if probability >= SURE_OF_LANGUAGE:
            self._current = likeliest
        return self._current or likeliest


class WhisperRules:
    """It serves the hypotheses of one chunk, which begin with the start token."""

    def __init__(self, special: SpecialTokens, options: Options, chunk: Chunk, tracker: LanguageTracker) -> None:
        self._special = special
        self._options = options
        self._steps = math.ceil(len(chunk.samples) / STEP)  # its length in timestamps
        self._latest_words = (chunk.sounds.max(initial=0) - SHORTEST_PHRASE - chunk.start) // STEP
        self._tracker = tracker
        self.language = options.language or "en"  # the one that it writes for
        self.sure_language: str | None = None  # the one that the model detects, if it is sure
        self.no_speech = 0.0  # the probability that there is none
        self._log_probs: dict[tuple[int, ...], float] = {}  # of the likeliest next token, by the text so far

    @property
    def prompt(self) -> list[int]:
        """The tokens that are forced between the start token and the text."""
        return self._special.prompt(self.language, self._options.translate, self._options.timestamps)

    def __call__(self, ids: list[int], logits: Array) -> Array:
        special = self._special
        position = len(ids) - 1
        if position == 0:
            self._read_first_logits(logits)
        prompt = self.prompt
        if position < len(prompt):
            logits[:] = -np.inf
            logits[prompt[position]] = 0
            return logits
        written = ids[1 + len(prompt) :]
        logits[special.end + 1 : special.first_timestamp] = -np.inf  # of the other special tokens, only EOS is allowed
        if not self._options.describes:
            logits[special.suppressed] = -np.inf
        elif (words := [token for token in written if token < special.end]) and words[0] not in special.suppressed:
            logits[: special.end] = -np.inf  # it is no description, so the rest is not needed
        if not written:
            logits[special.suppressed_at_start] = -np.inf
        if self._options.timestamps:
            self._restrict_timestamps(written, logits)
        else:
            logits[special.first_timestamp :] = -np.inf
        probabilities = softmax(logits)
        text = probabilities[: special.first_timestamp]
        times = probabilities[special.first_timestamp :]
        if times.sum() > text.max():  # neighbouring timestamps share their probability, so they compete together
            logits[: special.first_timestamp] = -np.inf
        self._log_probs[tuple(written)] = float(np.log(max(times.sum(), text.max())))
        return logits

    def log_probs(self, written: list[int]) -> list[float]:
        """Returns how sure the model was at each of the tokens that it wrote after the prompt."""
        return [self._log_probs[tuple(written[:length])] for length in range(len(written))]

    def _restrict_timestamps(self, written: list[int], logits: Array) -> None:
        """The text must be a row of segments, each of the form: start time, words, end time."""
        first = self._special.first_timestamp
        times = logits[first:]  # a view
        times[self._steps + 1 :] = -np.inf
        if not written:
            logits[:first] = -np.inf
            times[self._special.latest_start + 1 :] = -np.inf
            return
        stamps = [token - first for token in written if token >= first]
        if len(stamps) % 2 == 0:  # a segment has ended, so another one starts, or the text ends
            logits[: self._special.end] = -np.inf
            times[: stamps[-1]] = -np.inf
        elif written[-1] >= first:  # a segment has started, and needs words
            times[:] = -np.inf
            # Whisper stops here if it thinks that the input cuts this segment off. But a chunk ends in a pause.
            if stamps[-1] < self._latest_words:
                logits[self._special.end] = -np.inf
        else:  # and it ends later than it started
            times[: stamps[-1] + 1] = -np.inf

    def _read_first_logits(self, logits: Array) -> None:
        check_logits(logits.max())
        self.no_speech = float(softmax(logits)[self._special.no_speech])
        if languages := self._special.languages:
            probabilities = softmax(logits[list(languages.values())])
            likeliest = list(languages)[probabilities.argmax()]
            self.sure_language = likeliest if probabilities.max() >= SURE_OF_LANGUAGE else None
            self.language = self._options.language or self._tracker.choose(likeliest, probabilities.max())
