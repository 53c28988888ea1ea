"""Decodes a batch of chunks, and reads each one's tokens as phrases between timestamps."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np

from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module, to_cpu
from fastseq.data.audio import SPEECH_RATE
from fastseq.data.mel import log_mel
from fastseq.generation.beam import beam_search
from fastseq.generation.decoding import CachedDecoding
from fastseq.generation.engine import Engine
from fastseq.io.parsing import Json
from fastseq.layers.sequences import Memory, Sequences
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
    log_probs: list[float]  # of all its tokens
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
    # Text that the token limit has cut off is left for the next pass, unless there is nothing else.
    if text and (not phrases or ids[-1] == special.end):
        phrases.append(Phrase(start, chunk.end, text, text_log_probs))
    return phrases


class EncodedSources:
    """The engine's view of a Whisper whose sources are encoded already. A request's source is its place among them."""

    def __init__(self, model: Whisper, encoded: Sequence[Array]) -> None:
        self.vocab_size = model.vocab_size
        self.max_len = model.max_len
        self._model = model
        self._encoded = encoded

    def start_decoding(self, places: Array) -> CachedDecoding:
        encoded = [self._encoded[place] for place in places[:, 0]]
        memory = Memory(array_module(encoded[0]).concatenate(encoded), Sequences(list(map(len, encoded))), False)
        return CachedDecoding(self._model, places[:, :0], memory=memory)


class RuledDecoding:
    """Beam search's view of the same. It follows each hypothesis, and applies the rules of its chunk to its logits."""

    def __init__(self, sources: EncodedSources, rules: Sequence[WhisperRules]) -> None:
        self._sources = sources
        self._hypotheses: list[tuple[WhisperRules, list[int]]] = [(own, []) for own in rules]

    def start_decoding(self, places: Array, lengths: None) -> Self:
        self._decoding = self._sources.start_decoding(places)
        return self

    def step(self, ids: Array) -> Array:
        fed = zip(self._hypotheses, ids.tolist(), strict=True)
        self._hypotheses = [(rules, [*before, token]) for (rules, before), token in fed]
        logits = to_cpu(self._decoding.step(ids))
        for row, (rules, tokens) in zip(logits, self._hypotheses, strict=True):
            rules(tokens, row)  # in place
        return logits

    def select(self, rows: Array) -> None:
        self._hypotheses = [self._hypotheses[row] for row in rows]
        self._decoding.select(rows)


def _search(
    sources: EncodedSources, special: SpecialTokens, rules: list[WhisperRules], limits: list[int], beam_size: int
) -> list[list[int]]:
    """Returns the tokens after the start token, for each source."""
    places = np.arange(len(rules))[:, None]
    if beam_size > 1:
        ruled = RuledDecoding(sources, rules)
        found = beam_search(
            ruled, places, special.start, special.end, limits, beam_size=beam_size, ending="transformers"
        )
        return [best.ids for (best,) in found]
    engine = Engine(sources)
    greedy: Json = {"temperature": 0, "seed": 0, "end_id": special.end}
    requests = [
        engine.add([special.start], limit, source=place, logits_processors=[own], **greedy)
        for place, own, limit in zip(places, rules, limits, strict=True)
    ]
    for _ in engine.run():
        pass
    return [request.ids for request in requests]


def _token_limit(model: Whisper, chunk: Chunk, prompt: list[int], options: Options) -> int:
    text_limit = BASE_TOKEN_LIMIT + math.ceil(TOKENS_PER_SECOND * len(chunk.samples) / SPEECH_RATE)
    limit = len(prompt) + (DESCRIPTION_TOKENS if options.describes else text_limit)
    return min(limit, model.max_len - 1) if model.max_len else limit


def encode(model: Whisper, chunk: Chunk) -> Array:
    return model._encoded(log_mel(chunk.samples, model.n_mels, model.n_frames))


def decode(
    model: Whisper,
    special: SpecialTokens,
    chunks: Sequence[Chunk],
    encoded: Sequence[Array],
    options: Options,
    trackers: Sequence[LanguageTracker],
) -> list[Decoded]:
    rules = [WhisperRules(special, options, chunk, tracker) for chunk, tracker in zip(chunks, trackers, strict=True)]
    limits = [_token_limit(model, chunk, own.prompt, options) for chunk, own in zip(chunks, rules, strict=True)]
    outputs = _search(EncodedSources(model, encoded), special, rules, limits, options.beam_size)
    found = []
    for chunk, source, own, ids in zip(chunks, encoded, rules, outputs, strict=True):
        written = ids[len(own.prompt) :]
        log_probs = own.log_probs(written)
        phrases = _phrases(chunk, written, log_probs, special)
        found.append(Decoded(chunk, phrases, log_probs, ids[-1] == special.end, own, source))
    return found
