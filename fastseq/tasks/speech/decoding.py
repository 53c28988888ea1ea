"""Decodes a batch of chunks, and reads each one's tokens as phrases between timestamps."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from fastseq.backends.contract import Array
from fastseq.data.audio import SPEECH_RATE
from fastseq.data.mel import log_mel
from fastseq.generation.decoding import CachedDecoding
from fastseq.generation.engine import Engine
from fastseq.io.parsing import Json
from fastseq.models.whisper import Whisper
from fastseq.tasks.speech.chunks import Chunk
from fastseq.tasks.speech.rules import LanguageTracker, Options, WhisperRules
from fastseq.tasks.speech.special_tokens import STEP, SpecialTokens

BASE_TOKEN_LIMIT = 30  # a chunk may have this many tokens, plus TOKENS_PER_SECOND for each second
TOKENS_PER_SECOND = 40  # past that limit, the model is repeating itself
DESCRIPTION_TOKENS = 20  # enough for any description of a sound


class TimedWord(NamedTuple):
    start: int  # in samples from the recording's start
    end: int
    text: str
    tokens: slice  # of the phrase as it was decoded


class Phrase(NamedTuple):
    """The text between two timestamps."""

    start: int  # in samples from the recording's start
    end: int
    ids: list[int]
    log_probs: list[float]
    words: tuple[TimedWord, ...] = ()


class Decoded(NamedTuple):
    chunk: Chunk
    phrases: list[Phrase]
    ended: bool  # whether the model produced EOS before the token limit
    rules: WhisperRules
    encoded: Array  # the encoder's output (S, D)


def _phrases(chunk: Chunk, ids: list[int], log_probs: list[float], special: SpecialTokens) -> list[Phrase]:
    phrases: list[Phrase] = []
    start = chunk.start
    text: list[int] = []
    text_log_probs: list[float] = []
    for is_text, group in groupby(zip(ids, log_probs, strict=True), lambda pair: pair[0] < special.end):
        tokens, scores = zip(*group, strict=True)
        if is_text:
            text = list(tokens)
            text_log_probs = list(scores)
            continue
        times = [min(chunk.start + STEP * (x - special.first_timestamp), chunk.end) for x in tokens if x != special.end]
        if text and times:
            phrases.append(Phrase(start, times[0], text, text_log_probs))
            text = []
        start = times[-1] if times else start
    # Text that has no end time is unfinished, and is left for the next pass, unless there is nothing else.
    return [Phrase(start, chunk.end, text, text_log_probs)] if text and not phrases else phrases


class EncodedSources:
    """The engine's view of a Whisper whose sources are encoded already. A request's source is its place among them."""

    def __init__(self, model: Whisper, encoded: Sequence[Array]) -> None:
        self.vocab_size = model.vocab_size
        self.max_len = model.max_len
        self._model = model
        self._encoded = encoded

    def start_decoding(self, places: Array) -> CachedDecoding:
        return self._model._start_from_encoded([self._encoded[place] for place in places[:, 0]])


def encode(model: Whisper, chunk: Chunk) -> Array:
    return model._encoded(log_mel(chunk.samples, model.n_mels, model.n_frames))


def decode(
    model: Whisper,
    special: SpecialTokens,
    chunks: Sequence[Chunk],
    encoded: Sequence[Array],
    options: Options,
    tracker: LanguageTracker,
) -> list[Decoded]:
    engine = Engine(EncodedSources(model, encoded))
    started = []
    for place, chunk in enumerate(chunks):
        rules = WhisperRules(special, options, chunk, tracker)
        text_limit = BASE_TOKEN_LIMIT + math.ceil(TOKENS_PER_SECOND * len(chunk.samples) / SPEECH_RATE)
        limit = len(rules.prompt) + (DESCRIPTION_TOKENS if options.describes else text_limit)
        limit = min(limit, model.max_len - 1) if model.max_len else limit
        sampling: Json = {"temperature": 0, "seed": 0, "end_id": special.end, "logits_processors": [rules]}
        started.append((rules, engine.add([special.start], limit, source=[place], **sampling)))
    for _ in engine.run():
        pass
    found = []
    for chunk, own, (rules, request) in zip(chunks, encoded, started, strict=True):
        phrases = _phrases(chunk, request.ids[len(rules.prompt) :], rules.log_probs, special)
        found.append(Decoded(chunk, phrases, request.finish_reason == "stop", rules, own))
    return found
