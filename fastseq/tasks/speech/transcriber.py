"""`Transcriber`, which transcribes audio of any length with a Whisper."""

import math
import os
from collections.abc import Iterator
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.data.audio import SPEECH_RATE, audio_from_array, open_audio
from fastseq.data.batches import in_chunks
from fastseq.data.mel import HOP, WINDOW, log_mel
from fastseq.generation.engine import Engine
from fastseq.io.parsing import Json, check_keys
from fastseq.tasks.base import SPEECH, Task
from fastseq.tasks.meter import Meter
from fastseq.tasks.speech.chunks import Chunk, split_into_chunks
from fastseq.tasks.speech.rules import WhisperRules
from fastseq.tasks.speech.special_tokens import SpecialTokens
from fastseq.tokenizer.tokenizer import Tokenizer
from fastseq.training.report import speaker

CHUNKS_PER_BATCH = 6
# The settings of a feature extractor that `log_mel` matches.
FEATURES = {"sampling_rate": SPEECH_RATE, "n_fft": WINDOW, "hop_length": HOP, "padding_value": 0, "dither": 0}
BASE_TOKEN_LIMIT = 30  # a chunk may have this many tokens, plus TOKENS_PER_SECOND for each second
TOKENS_PER_SECOND = 40  # past that limit, the model is repeating itself
SHORTEST_HALVED = 4 * SPEECH_RATE
UNSPACED = "zh", "yue", "ja", "th", "lo", "my", "km", "bo"


class Segment(NamedTuple):
    start: float  # in seconds
    end: float
    text: str
    language: str  # the language that was spoken


class Transcript(NamedTuple):
    text: str
    language: str | None  # None if no language was given and there was no speech
    segments: list[Segment]


class Decoded(NamedTuple):
    ids: list[int]
    ended: bool  # whether the model produced EOS before the token limit
    is_speech: bool
    language: str


class Transcriber(Task):
    """Transcribe speech with a `Whisper` and its tokenizer.

    Open one with `Transcriber.load`. See :doc:`/docs/images_and_audio`.

    Parameters
    ----------
    model : Whisper
    tokenizer : Tokenizer
        The model's own tokenizer, with Whisper's special tokens.

    Attributes
    ----------
    model : Whisper
    tokenizer : Tokenizer

    Notes
    -----
    The model reads 30 seconds at a time. Longer audio is split at the longest pause between 15 and 30 seconds, so that
    words are not cut. Decoding is greedy. A chunk whose text keeps repeating is transcribed again in two halves.

    Silence and a steady hiss or hum give no text. Neither does a chunk that the model considers not to be speech and
    transcribes with low confidence. Music and other changing noise can still produce words.
    """

    _kind = SPEECH

    def __init__(self, model: Any, tokenizer: Tokenizer) -> None:
        if getattr(model, "input_kind", None) != "audio":
            raise TypeError(f"model must be a Whisper, not a {type(model).__name__}")
        super().__init__(model, tokenizer)
        self._features = FEATURES | {"feature_size": model.n_mels, "feature_extractor_type": "WhisperFeatureExtractor"}
        allowed = {key: [value] for key, value in (self._features | {"do_normalize": False}).items()}
        check_keys(dict(model.preprocessing or {}), "the model's preprocessing", allowed)

    @cached_property
    def _special_tokens(self) -> SpecialTokens:
        return SpecialTokens(self._model, self.tokenizer)

    def _stage(self, staging: Path, **config: object) -> None:
        own = self._features | {"chunk_length": self._model.n_frames * HOP // SPEECH_RATE}
        self._model.preprocessing = self._model.preprocessing or own
        super()._stage(staging)

    @property
    def languages(self) -> list[str]:
        """The codes of the languages that the model knows, such as "en"."""
        return list(self._special_tokens.languages) or ["en"]

    def features(self, samples: ArrayLike) -> Array:
        """Return the model's input, of shape (n_mels, n_frames), for up to 30 seconds of 16 kHz samples."""
        return log_mel(samples, self._model.n_mels, self._model.n_frames)

    def target(self, text: str, language: str = "en", *, translate: bool = False) -> list[int]:
        """Return the token ids to train on for a transcript, as one sequence of the model's `ts`.

        Parameters
        ----------
        text : str
            The transcript of up to 30 seconds of audio.
        language : str, default "en"
            The code of the spoken language.
        translate : bool, default False
            Whether `text` is an English translation of the speech.

        Returns
        -------
        list of int
            The start token, any language and task tokens, the no-timestamps token, the text and EOS.
        """
        special = self._special_tokens
        special.check(checks.choice("language", language, self.languages), translate)
        words = self.tokenizer.encode(f" {text.strip()}") if text.strip() else []
        return [special.start, *special.prompt(language, translate), *words, special.end]

    def _decode(self, chunks: list[Chunk], language: str | None, translate: bool) -> list[Decoded]:
        """Decodes the chunks greedily, in one batch."""
        special = self._special_tokens
        engine = Engine(self._model)
        started = []
        for chunk in chunks:
            rules = WhisperRules(special, language, translate)
            text_limit = BASE_TOKEN_LIMIT + math.ceil(TOKENS_PER_SECOND * len(chunk.samples) / SPEECH_RATE)
            limit = min(len(rules.prompt) + text_limit, self._model.max_len - 1)
            options: Json = {"temperature": 0, "seed": 0, "end_id": special.end, "logits_processors": [rules]}
            started.append((rules, engine.add([special.start], limit, source=self.features(chunk.samples), **options)))
        while engine.is_busy:
            engine.step()
        return [
            Decoded(request.ids[len(rules.prompt) :], request.finish_reason == "stop", rules.is_speech, rules.language)
            for rules, request in started
        ]

    def _segments(self, chunks: list[Chunk], language: str | None, translate: bool) -> Iterator[Segment]:
        """Transcribes the chunks. A chunk that reaches the token limit is transcribed again in halves."""
        chunks = [chunk for chunk in chunks if not chunk.is_silent()]
        for chunk, decoded in zip(chunks, self._decode(chunks, language, translate) if chunks else [], strict=True):
            if not decoded.is_speech:
                continue
            if not decoded.ended and len(chunk.samples) >= SHORTEST_HALVED:
                yield from self._segments(chunk.halves(), decoded.language, translate)
            elif words := self.tokenizer.decode([i for i in decoded.ids if i != self._special_tokens.end]).split():
                yield Segment(chunk.start / SPEECH_RATE, chunk.end / SPEECH_RATE, " ".join(words), decoded.language)

    def stream(
        self,
        recording: Any,
        language: str | None = None,
        *,
        rate: int | None = None,
        translate: bool | None = None,
        progress: bool = False,
    ) -> Iterator[Segment]:
        """Transcribe as `transcribe` does, but yield each segment as soon as it is ready.

        A file is read one block at a time. If it is damaged part-way, the segments before that point are yielded, and
        then a `ValueError` is raised.
        """
        language = self._special_tokens.language if language is None else language
        translate = self._special_tokens.translates if translate is None else checks.flag("translate", translate)
        self._special_tokens.check(language, translate)
        is_file = isinstance(recording, str | os.PathLike)
        if is_file == (rate is not None):
            raise ValueError("rate, in samples per second, must be given with samples, and not with a file")
        opening: Any = open_audio(recording, SPEECH_RATE)
        if rate is not None:
            opening = nullcontext(audio_from_array(recording, rate, SPEECH_RATE))
        return self._stream(opening, language, translate, progress)

    def _stream(self, opening: Any, language: str | None, translate: bool, progress: bool) -> Iterator[Segment]:
        errors = []

        def until_an_error(blocks: Iterator[Array]) -> Iterator[Array]:
            """Postpones a read error, so that the audio before it is still transcribed."""
            try:
                yield from blocks
            except ValueError as error:
                errors.append(error)

        with opening as recording:
            meter = Meter(recording.seconds, "seconds", speaker(progress))
            chunks = split_into_chunks(until_an_error(recording.blocks), self._model.n_frames * HOP)
            for batch in in_chunks(chunks, CHUNKS_PER_BATCH):
                meter.at(batch[0].start / SPEECH_RATE)
                yield from self._segments(batch, language, translate)
        if errors:
            raise errors[0]

    def transcribe(
        self,
        recording: Any,
        language: str | None = None,
        *,
        rate: int | None = None,
        translate: bool | None = None,
        progress: bool = False,
    ) -> Transcript:
        """Transcribe audio of any length.

        Parameters
        ----------
        recording : str, path or array of shape (frames,) or (frames, channels)
            An audio file, or samples from -1 to 1. Channels are averaged.
        language : str, optional
            The code of the spoken language, one of `languages`. The default is the checkpoint's setting. Without one,
            the language of each segment is detected.
        rate : int, optional
            The sample rate in Hz. It is required with an array, and not allowed with a file.
        translate : bool, optional
            Translate the speech into English. The default is the checkpoint's setting, or False.
        progress : bool, default False
            Print progress to standard error.

        Returns
        -------
        text : str
            The whole transcript.
        language : str or None
            The spoken language of the first segment. It is None if none was given and there is no speech.
        segments : list of named tuple
            Each has a `start` and an `end` in seconds, a `text` and a `language`. The times are where the audio was
            split, and not the times of the words.
        """
        segments = list(self.stream(recording, language, rate=rate, translate=translate, progress=progress))
        language = segments[0].language if segments else language
        translate = self._special_tokens.translates if translate is None else translate
        separator = "" if language in UNSPACED and not translate else " "
        return Transcript(separator.join(segment.text for segment in segments), language, segments)
