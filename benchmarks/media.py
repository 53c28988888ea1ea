"""Whisper and DETR beside their peers. Each library has a process of its own, and they take turns.

It needs torch, transformers, ctranslate2 and espeak-ng.

python -m benchmarks.media [ROW ...]
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import fastseq
from fastseq.tasks.speech.chunks import split_into_chunks

WHISPER = "openai/whisper-tiny"
DETR = "facebook/detr-resnet-50"
PICTURE = 1, 3, 800, 1066  # what a 4:3 photograph becomes
SUBJECTS = "The doctor", "My brother", "A student", "The teacher", "Her father"
DEEDS = "went to the market in the morning", "is reading a book about history", "will travel to the city next year"
RATE = 16_000
ROUNDS = 3
REPEATS = 3


class Row(NamedTuple):
    sentences: int  # none for a picture
    weights: str
    peers: list[str]


ROWS = {
    "clip": Row(8, "float32", ["transformers", "ctranslate2"]),
    "two_minutes": Row(44, "float32", ["transformers", "ctranslate2"]),
    "clip_int8": Row(8, "int8", ["ctranslate2"]),
    "two_minutes_int8": Row(44, "int8", ["ctranslate2"]),
    "detr": Row(0, "float32", ["transformers", "transformers, channels last"]),
}


def speech(sentences: int, folder: Path) -> np.ndarray:
    text = " ".join(f"{SUBJECTS[i % len(SUBJECTS)]} {DEEDS[i % len(DEEDS)]}." for i in range(sentences))
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "150", "-w", folder / "speech.wav", text], check=True)
    return fastseq.read_audio(folder / "speech.wav")


def transcription(library: str, row: Row, folder: Path) -> Callable[[], str]:
    """The peers get fastseq's pieces as one batch, and their features for nothing. All are told the language."""
    samples = speech(row.sentences, folder)
    if library == "fastseq":
        transcriber = fastseq.Transcriber.load(WHISPER, weights=row.weights)
        return lambda: transcriber.transcribe(samples, "en", rate=RATE).text

    import transformers

    features = np.stack([fastseq.log_mel(piece.samples) for piece in split_into_chunks([samples], 30 * RATE)])
    tokenizer = transformers.AutoTokenizer.from_pretrained(WHISPER)
    if library == "transformers":
        import torch

        model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
        generate = torch.inference_mode()(model.generate)
        return lambda: "".join(tokenizer.batch_decode(generate(torch.from_numpy(features), language="en"), True))

    import ctranslate2

    if not (folder / "converted").exists():
        ctranslate2.converters.TransformersConverter(WHISPER).convert(str(folder / "converted"))
    threads = fastseq.get_num_threads()
    model = ctranslate2.models.Whisper(str(folder / "converted"), compute_type=row.weights, intra_threads=threads)
    prompt = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]

    def run() -> str:
        found = model.generate(ctranslate2.StorageView.from_array(features), [prompt] * len(features), beam_size=1)
        return "".join(tokenizer.decode(result.sequences_ids[0]) for result in found)

    return run


def detection(library: str, folder: Path) -> Callable[[], Any]:
    """transformers gets the export, since the published names need timm."""
    pixels = np.random.default_rng(0).standard_normal(PICTURE, np.float32)
    ours = fastseq.from_pretrained(DETR)
    if library == "fastseq":
        return lambda: float(ours.predict(pixels).boxes.mean())

    import torch
    import transformers

    ours.save_pretrained(folder / "detr")
    layout = torch.channels_last if library.endswith("last") else torch.contiguous_format
    model = transformers.DetrForObjectDetection.from_pretrained(folder / "detr").to(memory_format=layout)
    given = torch.from_numpy(pixels).contiguous(memory_format=layout)
    return torch.inference_mode()(lambda: float(model(given).pred_boxes.mean()))


def work(library: str, name: str, folder: Path) -> None:
    run = transcription(library, ROWS[name], folder) if ROWS[name].sentences else detection(library, folder)
    result = run()
    times = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    print(
        json.dumps(
            {"times": times, "result": f"{len(result.split())} words" if ROWS[name].sentences else f"{result:.5f}"}
        )
    )


def main(names: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name in names or ROWS:
            times: dict[str, list[float]] = {library: [] for library in ["fastseq", *ROWS[name].peers]}
            results = {}
            for library in list(times) * ROUNDS:
                command = [sys.executable, "-m", __spec__.name, "--worker", library, name, folder]
                done = subprocess.run(command, capture_output=True, text=True)
                if done.returncode:
                    sys.exit(done.stderr)
                reply = json.loads(done.stdout.splitlines()[-1])
                times[library] += reply["times"]
                results[library] = reply["result"]
            own = statistics.median(times["fastseq"])
            for library, seconds in zip(times, map(statistics.median, times.values()), strict=True):
                print(f"{name:17} {library:28} {seconds:6.2f} s {seconds / own:5.2f}x  {results[library]}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        work(sys.argv[2], sys.argv[3], Path(sys.argv[4]))
    else:
        main(sys.argv[1:])
