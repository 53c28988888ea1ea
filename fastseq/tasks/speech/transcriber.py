"""`Transcriber`, which transcribes audio of any length with a Whisper."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.data.audio import SPEECH_RATE, AudioStream, audio_from_array, open_audio
from fastseq.data.mel import HOP, WINDOW, log_mel
from fastseq.data.metrics import WordErrors, word_error_rate
from fastseq.data.recordings import audio_path, reported_to, stated_language, transcript
from fastseq.data.records import OnError, Rows, read_records, unused_columns
from fastseq.io.parsing import Json, check_keys
from fastseq.notices import adding_up_notices, notify
from fastseq.tasks.base import SPEECH, Task
from fastseq.tasks.meter import Meter
from fastseq.tasks.speech.chunks import split_into_chunks
from fastseq.tasks.speech.passes import Passes
from fastseq.tasks.speech.rules import Options
from fastseq.tasks.speech.segments import Segment, Transcript, joined_text
from fastseq.tasks.speech.special_tokens import SpecialTokens
from fastseq.tokenizer.tokenizer import Tokenizer
from fastseq.training.report import speaker

WIDEST_BEAM = 20
# The settings of a feature extractor that `log_mel` matches.
FEATURES = {"sampling_rate": SPEECH_RATE, "n_fft": WINDOW, "hop_length": HOP, "padding_value": 0, "dither": 0}


class Transcriber(Task):
    """Transcribe speech with a `Whisper` and its tokenizer.

    Open one with `Transcriber.load`, or train one with `finetune`. See :doc:`/docs/speech`.

    Parameters
    ----------
    model : Whisper
    tokenizer : Tokenizer
        The model's own tokenizer, with Whisper's special tokens.

    Attributes
    ----------
    model : Whisper
    tokenizer : Tokenizer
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
        return [special.start, *special.prompt(language, translate), *self._text_ids(text), special.end]

    def _text_ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(f" {text.strip()}") if text.strip() else []

    def _options(
        self, language: str | None, translate: bool | None, timestamps: bool, words: bool, beam_size: int
    ) -> Options:
        special = self._special_tokens
        language = special.language if language is None else language
        translate = special.translates if translate is None else checks.flag("translate", translate)
        special.check(language, translate)
        timestamps = checks.flag("timestamps", timestamps) and special.has_timestamps
        beam_size = checks.whole_number("beam_size", beam_size, 1, WIDEST_BEAM)
        return Options(language, translate, timestamps, checks.flag("words", words), beam_size)

    def stream(
        self,
        recording: Any,
        language: str | None = None,
        *,
        rate: int | None = None,
        translate: bool | None = None,
        timestamps: bool = True,
        words: bool = False,
        beam_size: int = 1,
        progress: bool = False,
    ) -> Iterator[Segment]:
        """Transcribe as `transcribe` does, but yield each segment as soon as it is ready.

        A file is read one block at a time. If it is damaged or cut short, the segments of all that can be read are
        yielded, and then a `ValueError` is raised.
        """
        options = self._options(language, translate, timestamps, words, beam_size)
        is_file = isinstance(recording, str | os.PathLike)
        if is_file == (rate is not None):
            raise ValueError("rate, in samples per second, must be given with samples, and not with a file")
        opening: AbstractContextManager[AudioStream] = open_audio(recording, SPEECH_RATE)
        if rate is not None:
            opening = nullcontext(audio_from_array(recording, rate, SPEECH_RATE))
        return self._stream(opening, options, progress)

    def _stream(
        self, opening: AbstractContextManager[AudioStream], options: Options, progress: bool
    ) -> Iterator[Segment]:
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
            yield from Passes(self._model, self.tokenizer, self._special_tokens, options).segments(chunks, meter.at)
        if errors:
            raise errors[0]

    def transcribe(
        self,
        recording: Any,
        language: str | None = None,
        *,
        rate: int | None = None,
        translate: bool | None = None,
        timestamps: bool = True,
        words: bool = False,
        beam_size: int = 1,
        progress: bool = False,
    ) -> Transcript:
        """Transcribe audio of any length.

        Parameters
        ----------
        recording : str, path or array of shape (frames,) or (frames, channels)
            An audio or video file, or samples from -1 to 1. Channels are averaged.
        language : str, optional
            The code of the spoken language, one of `languages`. The default is the checkpoint's setting. Without one,
            the language of each segment is detected.
        rate : int, optional
            The sample rate in Hz. It is required with an array, and not allowed with a file.
        translate : bool, optional
            Translate the speech into English. The default is the checkpoint's setting, or False.
        timestamps : bool, default True
            Decode with timestamp tokens, if the model has them. Turn this off for a model that has forgotten them in
            fine-tuning. The times then come from the cross-attention if the checkpoint names its alignment heads, and
            otherwise a segment lasts up to 30 seconds.
        words : bool, default False
            Also give the times of each word.
        beam_size : int, default 1
            The number of hypotheses, up to 20. With 1, decoding is greedy. A beam of 5 is slower, and often more right.
        progress : bool, default False
            Print progress to standard error.

        Returns
        -------
        text : str
            The whole transcript.
        language : str or None
            The spoken language of the first segment. It is None if none was given and there is no speech.
        segments : list of named tuple
            Each has a `start` and an `end` in seconds, a `text`, a `language` and `words`. If those were asked for,
            each word has a `start`, an `end` and a `text`.
        """
        options = self._options(language, translate, timestamps, words, beam_size)
        choices: Json = {"translate": translate, "timestamps": timestamps, "words": words, "beam_size": beam_size}
        segments = list(self.stream(recording, language, rate=rate, progress=progress, **choices))
        language = segments[0].language if segments else language
        return Transcript(joined_text(segments, options.translate), language, segments)

    def evaluate(
        self,
        rows: Rows,
        encoding: str = "utf-8",
        *,
        language: str | None = None,
        text_column: str | None = None,
        on_error: OnError = None,
        progress: bool = False,
    ) -> WordErrors:
        """Transcribe some recordings, and measure the word error rate.

        Parameters
        ----------
        rows : str, path or iterable of dict
            A table of audio files and their transcripts, as for `finetune`. The recordings may have any length.
        encoding : str, default "utf-8"
            The encoding of the table.
        language : str, optional
            The spoken language of the rows that have no "language" column. The default is as in `transcribe`.
        text_column : str, optional
            The column of the transcripts. The default is a usual name, such as "text", or the one used in fine-tuning.
        on_error : callable, optional
            Called with the exception for each file that cannot be read, which is then skipped. By default, it is
            raised.
        progress : bool, default False
            Print progress to standard error.

        Returns
        -------
        named tuple
            It has the `rate`, the number of `errors`, the number of `words` in the transcripts, and that of `rows`.
        """
        self._special_tokens.check(language, False)
        records = list(read_records(rows, encoding))
        tuned_on = self._saved.get("data", {}).get("text_column")
        text_column = text_column or (tuned_on if tuned_on and records[0].has(tuned_on) else None)
        examples = [
            (audio_path(x), stated_language(x, self.languages) or language, transcript(x, text_column)) for x in records
        ]
        unused = unused_columns(records)
        notify(len(unused), "column", f"will not be used: {', '.join(map(repr, unused))}")
        meter = Meter(len(examples), "recordings", speaker(progress))
        hypotheses = []
        references = []
        with adding_up_notices():
            for done, (path, spoken, reference) in enumerate(examples):
                meter.at(done)
                with reported_to(on_error):
                    hypotheses.append(self.transcribe(path, spoken).text)
                    references.append(reference)
        if not references:
            raise ValueError("none of the recordings can be read")
        return word_error_rate(hypotheses, references)
