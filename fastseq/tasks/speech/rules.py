"""The logits processor that takes Whisper from its start token, through its language and task, to the text."""

import numpy as np

from fastseq.backends.contract import Array
from fastseq.generation.decoding import check_logits
from fastseq.layers.activation import softmax
from fastseq.tasks.speech.special_tokens import SpecialTokens

NO_SPEECH_THRESHOLD = 0.6  # above this probability of no speech, a low-confidence text is dropped
LOG_PROB_THRESHOLD = -1.0  # a text has low confidence unless its mean log-probability is above this


class WhisperRules:
    """It serves one greedy request, whose prompt is the start token. If `language` is None, it detects one."""

    def __init__(self, special: SpecialTokens, language: str | None, translate: bool) -> None:
        self._special = special
        self._translate = translate
        self.language = language or "en"
        self._detects_language = language is None and bool(special.languages)
        self._no_speech = 0.0
        self._log_probs: list[float] = []  # of the text's tokens, only if the chunk may not be speech

    @property
    def prompt(self) -> list[int]:
        """The tokens that are forced between the start token and the text."""
        return self._special.prompt(self.language, self._translate)

    @property
    def is_speech(self) -> bool:
        return not self._log_probs or float(np.mean(self._log_probs)) > LOG_PROB_THRESHOLD

    def __call__(self, ids: list[int], logits: Array) -> Array:
        special = self._special
        position = len(ids) - 1
        if position == 0:
            self._read_first_logits(logits)
        prompt = self.prompt
        if position < len(prompt):
            return np.where(np.arange(len(logits)) == prompt[position], 0.0, -np.inf)
        logits[special.end + 1 :] = -np.inf  # EOS is the only special token allowed
        logits[special.suppressed] = -np.inf
        if position == len(prompt):
            logits[special.suppressed_at_start] = -np.inf
        if self._no_speech > NO_SPEECH_THRESHOLD:
            self._log_probs.append(np.log(softmax(logits).max()))
        return logits

    def _read_first_logits(self, logits: Array) -> None:
        check_logits(logits.max())
        self._no_speech = float(softmax(logits)[self._special.no_speech])
        if self._detects_language:
            languages = self._special.languages
            self.language = max(languages, key=lambda code: logits[languages[code]])
