"""Long recordings of Multi30k's validation sentences, each of which starts at a known time."""

import re
import shutil
import subprocess
import wave
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import fastseq
from benchmarks.timing import require_package
from fastseq.data.audio import audio_from_array

RATE = 16_000
PIPER_VOICE = "en/en_US/john/medium/en_US-john-medium.onnx"
PAUSES = {0.2: 0.3, 0.4: 0.3, 0.7: 0.25, 1.5: 0.12, 4.0: 0.03}  # the seconds after a sentence, and their probability
AUDIBLE = 0.02


class Recording(NamedTuple):
    path: Path
    sentences: list[str]
    starts: list[float]  # in seconds


def write_wav(path: Path, samples: np.ndarray, repeats: int = 1) -> Path:
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        for _ in range(repeats):
            file.writeframes((32_767 * samples).astype("<i2").tobytes())
    return path


def espeak(folder: Path) -> Callable[[str], np.ndarray]:
    if not shutil.which("espeak-ng"):
        pytest.skip("espeak-ng is not installed")

    def speak(text: str) -> np.ndarray:
        subprocess.run(["espeak-ng", "-v", "en-us", "-s", "150", "-w", folder / "said.wav", "--", text], check=True)
        return fastseq.read_audio(folder / "said.wav")

    return speak


def piper(_: Path) -> Callable[[str], np.ndarray]:
    """A neural voice, which sounds more natural. Its noise is turned off, so that every run has the same speech."""
    require_package("piper")
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", PIPER_VOICE + end) for end in ("", ".json")))

    def speak(text: str) -> np.ndarray:
        parts = voice.synthesize(text, SynthesisConfig(noise_scale=0, noise_w_scale=0))
        samples = 0.6 * np.concatenate([part.audio_float_array for part in parts])
        return np.concatenate(list(audio_from_array(samples, voice.config.sample_rate, RATE).blocks))

    return speak


VOICES = {"espeak": espeak, "piper": piper}


def record_sentences(voice: str, folder: Path, seconds: float) -> Recording:
    """Sentences with digits are left out, since a number has several right spellings."""
    speak = VOICES[voice](folder)
    random = np.random.default_rng(0)
    recording = Recording(folder / f"{voice}.wav", [], [])
    parts = []
    for sentence in fastseq.read_lines(fastseq.datasets.multi30k("valid")[0]):
        if (done := sum(map(len, parts))) >= seconds * RATE:
            break
        if not re.search(r"\d", sentence):
            samples = speak(sentence)
            recording.sentences.append(sentence)
            recording.starts.append((done + np.argmax(abs(samples) > AUDIBLE)) / RATE)
            parts.append(np.pad(samples, (0, round(RATE * random.choice(list(PAUSES), p=list(PAUSES.values()))))))
    write_wav(recording.path, np.concatenate(parts))
    return recording
