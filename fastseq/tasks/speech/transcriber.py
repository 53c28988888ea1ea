import os
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import to_cpu
from fastseq.data.audio import SPEECH_RATE, opened_recording, recording_of
from fastseq.data.mel import HOP, WINDOW, log_mel
from fastseq.files import StrPath
from fastseq.generation.decoding import check_scores
from fastseq.io import hub
from fastseq.layers.activation import softmax
from fastseq.models.whisper import Whisper
from fastseq.tasks.meter import Meter
from fastseq.tasks.opening import open_family
from fastseq.tasks.speech.marks import Marks
from fastseq.tasks.speech.pieces import Piece, pieces_of
from fastseq.tokenizer.tokenizer import Tokenizer
from fastseq.training.report import speaker
from fastseq.weights.moving import Device
from fastseq.weights.quantizing import Weights

PIECES_AT_ONCE = 6
FEATURES = {"sampling_rate": SPEECH_RATE, "n_fft": WINDOW, "hop_length": HOP}  # as `log_mel` has them
NO_SPEECH = 0.6  # the model's probability of that, above which a doubtful text is dropped
DOUBTFUL = -1.0  # a mean log-probability
FEWEST_TOKENS = 30  # that a piece may have
TOKENS_A_SECOND = 40  # and more. Past those, the model is repeating itself.
SHORTEST_HALVED = 4 * SPEECH_RATE
UNSPACED = "zh", "yue", "ja", "th", "lo", "my", "km", "bo"


class Segment(NamedTuple):
    start: float  # in seconds
    end: float
    text: str
    language: str  # that was spoken


class Transcript(NamedTuple):
    text: str
    language: str | None  # None if none was given, and nothing was said
    segments: list[Segment]


class Heard(NamedTuple):
    ids: list[int]
    ended: bool  # by the model's own choice
    is_speech: bool
    language: str


class Transcriber:
    """A `Whisper` and its `Tokenizer`. A recording is a file's name, or floats (frames,) or (frames, channels)."""

    def __init__(self, model: Any, tokenizer: Tokenizer) -> None:
        if getattr(model, "input_kind", None) != "audio":
            raise TypeError(f"model must be a Whisper, not a {type(model).__name__}")
        for key, value in FEATURES.items():
            if (found := (model.preprocessing or {}).get(key, value)) != value:
                raise ValueError(f"the model's preprocessing has {key} = {found!r}, but only {value} is supported")
        self.model = model
        self.tokenizer = tokenizer
        self._marks = Marks(model, tokenizer)

    @classmethod
    def load(
        cls,
        name_or_folder: StrPath,
        device: Device = "cpu",
        *,
        revision: str | None = None,
        weights: Weights | None = None,
    ) -> Self:
        """Opens a checkpoint or an adapter, by its folder or Hugging Face name."""
        files = hub.files_of(name_or_folder, revision)
        return cls(open_family(Whisper, files, device, None, weights), Tokenizer.from_pretrained(files))

    @property
    def languages(self) -> list[str]:
        """Their codes, such as "en"."""
        return list(self._marks.languages) or ["en"]

    def features(self, samples: ArrayLike) -> Array:
        """What the model is given for a piece at 16 kHz, (n_mels, n_frames)."""
        return log_mel(samples, self.model.n_mels, self.model.n_frames)

    def target(self, text: str, language: str = "en", *, translate: bool = False) -> list[int]:
        """The ids that the model should give for a piece with this text, as a row of its `ts`."""
        self._marks.check(checks.choice("language", language, self.languages), translate)
        words = self.tokenizer.encode(f" {text.strip()}") if text.strip() else []
        return [self._marks.start, *self._marks.prompt(language, translate), *words, self._marks.end]

    def _likeliest_language(self, scores: Array, no_speech: Array) -> str:
        """From the scores (N, V) after the start. Each piece has a say, as far as it is speech."""
        if not self._marks.languages:
            return "en"
        votes = softmax(scores[:, list(self._marks.languages.values())]) * (1 - no_speech[:, None])
        return self.languages[votes.sum(axis=0).argmax()]

    def _hear(self, pieces: list[Piece], language: str | None, translate: bool) -> list[Heard]:
        """The likeliest token at each step. Pieces that have ended leave the batch."""
        marks = self._marks
        features = np.stack([self.features(piece.samples) for piece in pieces])
        decoding = self.model.start_decoding(features)
        scores = to_cpu(decoding.step(np.full(len(pieces), marks.start)))
        check_scores(scores.max(axis=1))
        no_speech = softmax(scores)[:, marks.no_speech]
        language = language or self._likeliest_language(scores, no_speech)
        prompt = marks.prompt(language, translate)
        seconds = np.array([len(piece.samples) / SPEECH_RATE for piece in pieces])
        limits = np.minimum(FEWEST_TOKENS + TOKENS_A_SECOND * seconds, self.model.max_len - 1 - len(prompt))

        texts: list[list[int]] = [[] for _ in pieces]
        log_probs = np.zeros(len(pieces))
        rows = np.arange(len(pieces))
        fed = np.tile(prompt, (len(pieces), 1))
        while len(rows):
            length = len(texts[rows[0]])
            scores = to_cpu(decoding.step(fed))[:, : marks.end + 1]  # no other mark may come
            scores[:, marks.never + ([] if length else marks.not_first)] = -np.inf
            fed = scores.argmax(axis=1)
            check_scores(scores[np.arange(len(rows)), fed])
            for row, own_scores, chosen in zip(rows.tolist(), scores, fed.tolist(), strict=True):
                texts[row].append(chosen)
                if no_speech[row] > NO_SPEECH:  # or else it is not needed
                    log_probs[row] += np.log(softmax(own_scores)[chosen])
            going_on = np.flatnonzero((fed != marks.end) & (length + 1 < limits[rows]))
            if 0 < len(going_on) < len(rows):
                decoding.select(going_on)
            rows = rows[going_on]
            fed = fed[going_on]
        return [
            Heard(ids, ids[-1] == marks.end, log_prob / len(ids) > DOUBTFUL, language)
            for ids, log_prob in zip(texts, log_probs.tolist(), strict=True)
        ]

    def _segments(self, pieces: list[Piece], language: str | None, translate: bool) -> Iterator[Segment]:
        """A piece whose text does not end is heard again in halves."""
        pieces = [piece for piece in pieces if not piece.is_silent()]
        for piece, heard in zip(pieces, self._hear(pieces, language, translate) if pieces else [], strict=True):
            if not heard.is_speech:
                continue
            if not heard.ended and len(piece.samples) >= SHORTEST_HALVED:
                yield from self._segments(piece.halves(), heard.language, translate)
            elif text := " ".join(self.tokenizer.decode([i for i in heard.ids if i != self._marks.end]).split()):
                yield Segment(piece.start / SPEECH_RATE, piece.end / SPEECH_RATE, text, heard.language)

    def stream(
        self,
        recording: Any,
        language: str | None = None,
        *,
        rate: int | None = None,
        translate: bool = False,
        progress: bool = False,
    ) -> Iterator[Segment]:
        """`transcribe`, as the pieces are heard. A file is never in memory whole."""
        self._marks.check(language, checks.flag("translate", translate))
        is_file = isinstance(recording, str | os.PathLike)
        if is_file == (rate is not None):
            raise ValueError(
                "rate, in samples a second, must be given with samples, and not with a file, which has its own"
            )
        opening: Any = opened_recording(recording, SPEECH_RATE)
        if rate is not None:
            opening = nullcontext(recording_of(recording, rate, SPEECH_RATE))
        return self._stream(opening, language, translate, progress)

    def _stream(self, opening: Any, language: str | None, translate: bool, progress: bool) -> Iterator[Segment]:
        faults = []

        def until_a_fault(blocks: Iterator[Array]) -> Iterator[Array]:
            """What came before it is still heard."""
            try:
                yield from blocks
            except ValueError as error:
                faults.append(error)

        with opening as recording:
            meter = Meter(recording.seconds, "seconds", speaker(progress))
            pieces = pieces_of(until_a_fault(recording.blocks), self.model.n_frames * HOP)
            while batch := list(islice(pieces, PIECES_AT_ONCE)):
                meter.at(batch[0].start / SPEECH_RATE)
                for segment in self._segments(batch, language, translate):
                    language = segment.language
                    yield segment
        if faults:
            raise faults[0]

    def transcribe(
        self,
        recording: Any,
        language: str | None = None,
        *,
        rate: int | None = None,
        translate: bool = False,
        progress: bool = False,
    ) -> Transcript:
        """Of any length. Without a `language`, it is told from the first speech. `translate` gives English."""
        segments = list(self.stream(recording, language, rate=rate, translate=translate, progress=progress))
        language = segments[0].language if segments else language
        joint = "" if language in UNSPACED and not translate else " "
        return Transcript(joint.join(segment.text for segment in segments), language, segments)

    def save_pretrained(self, folder: StrPath) -> None:
        """Writes a folder that `load` and `transformers` open."""
        own = {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": self.model.n_mels}
        own["chunk_length"] = self.model.n_frames * HOP // SPEECH_RATE
        self.model.preprocessing = self.model.preprocessing or own | FEATURES
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.tokenizer}, {self.model})"
