"""One library's transcription of a file. Each is told that the language is English.

fastseq's time includes reading the file. The others get the samples, since faster-whisper 1.2 cannot call PyAV 19.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import fastseq
from benchmarks.checkpoints.cases import CONVERTED
from benchmarks.worker import Job

Cues = list[tuple[float, str]]  # each one's start in seconds, and its text
FASTER_WHISPER = {
    "faster-whisper": {},  # its defaults: one window after another, with a beam of 5
    "faster-whisper-greedy": {"beam_size": 1},
    "faster-whisper-batched": {"beam_size": 1, "batch_size": 8},  # this gives no times within a window
    "faster-whisper-batched-16": {"beam_size": 1, "batch_size": 16},
    "faster-whisper-batched-beam": {"batch_size": 8},
    "faster-whisper-batched-timed": {"beam_size": 1, "batch_size": 8, "without_timestamps": False},
}


@dataclass
class SpeechJob(Job):
    library: str
    model: str
    weights: str
    path: Path
    threads: int

    @property
    def _converted(self) -> Path:
        return CONVERTED / "faster-whisper" / Path(self.model).name

    def convert(self) -> None:
        if self.library in FASTER_WHISPER and not (self._converted / "model.bin").exists():
            from ctranslate2.converters import TransformersConverter

            converter = TransformersConverter(self.model, copy_files=["tokenizer.json", "preprocessor_config.json"])
            self._converted.mkdir(parents=True, exist_ok=True)
            converter.convert(str(self._converted), force=True)

    def _with_fastseq(self) -> Callable[[], Cues]:
        transcriber = fastseq.Transcriber.load(self.model, weights=self.weights)
        beam_size = 5 if self.library == "fastseq-beam" else 1
        return lambda: [(x.start, x.text) for x in transcriber.stream(self.path, "en", beam_size=beam_size)]

    def _with_faster_whisper(self) -> Callable[[], Cues]:
        sys.modules.update(torch=None, transformers=None)  # CTranslate2 would import them, which would count as memory
        from faster_whisper import BatchedInferencePipeline, WhisperModel

        options = FASTER_WHISPER[self.library]
        model = WhisperModel(str(self._converted), "cpu", compute_type=self.weights, cpu_threads=self.threads)
        pipeline = BatchedInferencePipeline(model) if "batch_size" in options else model
        samples = fastseq.read_audio(self.path)
        return lambda: [(x.start, x.text) for x in pipeline.transcribe(samples, "en", **options)[0]]

    def _with_transformers(self) -> Callable[[], Cues]:
        import torch
        import transformers

        torch.set_num_threads(self.threads)
        dtype = torch.bfloat16 if self.library.endswith("bf16") else torch.float32
        model = transformers.WhisperForConditionalGeneration.from_pretrained(self.model, dtype=dtype)
        processor = transformers.WhisperProcessor.from_pretrained(self.model)
        samples = fastseq.read_audio(self.path)

        def transcribe() -> Cues:
            whole = {"truncation": False, "padding": "longest", "return_attention_mask": True}
            inputs = processor(samples, sampling_rate=16_000, return_tensors="pt", **whole)
            found = model.generate(**inputs.to(dtype), language="en", return_timestamps=True, return_segments=True)
            decode = processor.tokenizer.decode
            return [(float(x["start"]), decode(x["tokens"], skip_special_tokens=True)) for x in found["segments"][0]]

        return transcribe

    @cached_property
    def _transcribe(self) -> Callable[[], Cues]:
        if self.library in FASTER_WHISPER:
            return self._with_faster_whisper()
        return self._with_transformers() if self.library.startswith("transformers") else self._with_fastseq()

    def load(self) -> None:
        _ = self._transcribe

    def step(self) -> None:
        self._cues = self._transcribe()

    def cues(self) -> Cues:
        return self._cues
