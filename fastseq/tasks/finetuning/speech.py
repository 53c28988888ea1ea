"""Fine-tuning a Whisper on recordings and their transcripts."""

import hashlib
import math
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.data.audio import SPEECH_RATE, open_audio, read_audio
from fastseq.data.batches import Batch
from fastseq.data.examples import Example, ExampleMaker, padded
from fastseq.data.mel import HOP
from fastseq.data.metrics import word_error_rate
from fastseq.data.recordings import audio_path, reported_to, stated_language, transcript
from fastseq.data.records import Record
from fastseq.io.checkpoint import Checkpoint
from fastseq.io.source import source_of
from fastseq.notices import notify
from fastseq.tasks.finetuning.job import TuningJob
from fastseq.tasks.meter import Meter
from fastseq.tasks.speech.chunks import Chunk
from fastseq.tasks.speech.language import language_scores
from fastseq.tasks.speech.special_tokens import STEP
from fastseq.tasks.speech.transcriber import Transcriber
from fastseq.training.validation import Metrics

MAX_CACHED_BYTES = 1 << 30  # for samples. Recordings that do not fit are read again when they are needed.
PAUSE_STEPS = 10  # the silence between two recordings that share an input
UNTIMED_SHARE = 4  # one input in this many is taught without timestamps, as other programs decode by default
OTHER_TOKENS = 5  # of a target, beside its text and timestamps: start, language, task, no-timestamps and EOS
LANGUAGE_SAMPLE = 8  # the recordings from which the language is detected
LEAST_AGREEMENT = 0.75  # the fraction of them that must be in one language


@dataclass
class Clip:
    path: Path
    text: str
    language: str | None  # None until it is detected
    ids: list[int]  # of the text
    steps: int  # its length, in steps of the encoder
    speech: tuple[int, int]  # the steps at which the sound starts and ends
    digest: bytes  # of the samples
    cached: Array | None

    def samples(self) -> Array:
        return read_audio(self.path) if self.cached is None else self.cached


class SpeechJob(TuningJob, ExampleMaker):
    """Whisper always reads 30 seconds. Short recordings therefore share an input, each between its own timestamps."""

    data_defaults = {"batch_size": None, "batch_tokens": 6000, "text_column": None, "language": None}
    max_held_out = 100
    reports_first_loss = True
    left_out = "too long for the model, or unreadable"
    task: Transcriber

    def open(self, checkpoint: Checkpoint) -> ExampleMaker:
        self.task = Transcriber.load(checkpoint)
        self._special = self.task._special_tokens
        self._special.check(self.data.language, False)
        self._steps = self.task._model.n_frames * HOP // STEP
        self._clips: dict[str, Clip] = {}  # by place
        self._cached_bytes = 0
        return self

    def files_of(self, record: Record) -> list[Path]:
        return [path] if os.path.isfile(path := audio_path(record)) else []  # a pipe can be read only once

    def _read(self, path: Path) -> Array:
        """Stops soon after the longest that the model reads."""
        samples = np.empty(0, np.float32)
        with open_audio(path, SPEECH_RATE) as stream:
            while len(samples) <= self._steps * STEP and (block := next(stream.blocks, None)) is not None:
                samples = np.concatenate([samples, block])
        if not len(samples):
            raise ValueError(f"{path} holds no samples")
        return samples

    def _clip(self, path: Path, text: str, language: str | None) -> Clip:
        samples = self._read(path)
        start, end = Chunk(0, samples).tightened(0, len(samples))
        speech = start // STEP, math.ceil(end / STEP)
        digest = hashlib.sha256(samples.tobytes()).digest()
        self._cached_bytes += samples.nbytes
        cached = samples if self._cached_bytes < MAX_CACHED_BYTES else None
        steps = math.ceil(len(samples) / STEP)
        return Clip(path, text, language, self.task._text_ids(text), steps, speech, digest, cached)

    def _fit_together(self, clips: Sequence[Clip]) -> bool:
        steps = sum(clip.steps + PAUSE_STEPS for clip in clips) - PAUSE_STEPS
        tokens = OTHER_TOKENS + sum(len(clip.ids) + 2 for clip in clips)
        is_one_language = len({clip.language for clip in clips}) == 1
        return steps <= self._steps and tokens <= self.task._model.max_len and is_one_language

    def groups(self, records: Iterable[Record]) -> list[list[Example]]:
        rows = [  # every row is checked before any audio is read
            (x.place, audio_path(x), transcript(x, self.data.text_column), stated_language(x, self.task.languages))
            for x in records
        ]
        if not any(text for _, _, text, _ in rows):
            raise ValueError(f"{rows[0][0]}: its transcript is empty, and so are all the others")
        meter = Meter(len(rows), "recordings", self.run.say)
        cause = f"left out for lasting over {self._steps * STEP / SPEECH_RATE:g} seconds, or having too long a text"
        groups = []
        for done, (place, path, text, language) in enumerate(rows):
            meter.at(done)
            with reported_to(self.on_error):
                clip = self._clip(path, text, language)
                notify(not (fits := self._fit_together([clip])), "example", cause, place)
                if fits:
                    self._clips[place] = clip
                    groups.append([Example.of([self._special.start], [*clip.ids, self._special.end], place)])
        return groups

    def key(self, example: Example) -> bytes:
        return self._clips[example.place].digest

    def length(self, example: Example) -> int:
        return self._clips[example.place].steps

    def _detected_language(self, clips: Sequence[Clip]) -> str:
        if self._special.translates:  # the text is then in English, whatever is spoken
            raise ValueError("a model that translates needs --language, or a column named language")
        spoken = [clip for clip in clips if clip.ids] or clips
        languages = self.task.languages
        votes: Counter[str] = Counter()
        for clip in spoken[:: math.ceil(len(spoken) / LANGUAGE_SAMPLE)]:
            scores = language_scores(self.task._model, self._special, self.task.features(clip.samples()), clip.ids)
            votes[languages[scores.argmax()]] += 1
        ((language, count),) = votes.most_common(1)
        if count < LEAST_AGREEMENT * votes.total():
            raise ValueError(
                f"the language of the recordings is unclear ({', '.join(votes)}); give --language, or a column named "
                "language"
            )
        return language

    def _choose_languages(self) -> None:
        """A model that learns one language is saved with it, so that it need not be detected."""
        clips = self._clips.values()
        if unknown := [clip for clip in clips if clip.language is None]:
            stated = self.data.language or self._special.language or (None if self._special.languages else "en")
            self.data.language = checks.choice(
                "language", stated or self._detected_language(unknown), self.task.languages
            )
        for clip in unknown:
            clip.language = self.data.language
        languages = sorted({str(clip.language) for clip in clips})
        self.run.say(f"their language is {' and '.join(languages)}")
        if self._special.languages:
            generation = source_of(self.task._model).generation
            generation.pop("forced_decoder_ids", None)
            self._special.language = languages[0] if len(languages) == 1 else None
            generation["language"] = self._special.language
            generation["task"] = "translate" if self._special.translates else "transcribe"

    def describe(self, examples: Sequence[Example]) -> None:
        self._choose_languages()
        minutes = sum(map(self.length, examples)) * STEP / SPEECH_RATE / 60
        self.run.say(f"they last {minutes:,.1f} minutes")
        self.preview(examples[0])

    def _input_and_target(self, clips: Sequence[Clip]) -> tuple[Array, Array]:
        special = self._special
        is_timed = special.has_timestamps and clips[0].digest[0] % UNTIMED_SHARE != 0
        samples = np.zeros(self._steps * STEP, np.float32)
        text: list[int] = []
        offset = 0
        for clip in clips:
            own = clip.samples()
            samples[offset * STEP :][: len(own)] = own
            start, end = (offset + step for step in clip.speech)
            start = start if text else min(start, special.latest_start)
            times = [special.first_timestamp + start], [special.first_timestamp + end]
            text += times[0] + clip.ids + times[1] if is_timed and clip.ids else clip.ids
            offset += clip.steps + PAUSE_STEPS
        prompt = special.prompt(str(clips[0].language), special.translates, is_timed)
        return self.task.features(samples[: offset * STEP]), np.array([special.start, *prompt, *text, special.end])

    def batch(self, examples: Sequence[Example]) -> Batch:
        inputs: list[list[Clip]] = []
        for clip in (self._clips[example.place] for example in examples):
            shared = next((clips for clips in inputs if self._fit_together([*clips, clip])), None)
            if shared is None:
                inputs.append([clip])
            else:
                shared.append(clip)
        features, targets = zip(*map(self._input_and_target, inputs), strict=True)
        return Batch((np.stack(features), padded(targets, -1)), sum(len(target) - 1 for target in targets))

    def metrics(self, valid: Sequence[Example]) -> Metrics:
        clips = [self._clips[example.place] for example in valid]

        def error_rate(_: object) -> float:
            found = [self.task.transcribe(clip.samples(), clip.language, rate=SPEECH_RATE).text for clip in clips]
            return word_error_rate(found, [clip.text for clip in clips]).rate

        return {"WER": error_rate} if any(map(str.isalnum, "".join(clip.text for clip in clips))) else {}
