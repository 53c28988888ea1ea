"""A small Transformer learns to read dates aloud, from examples that espeak-ng speaks (Li et al., 2019).

It reads characters, and predicts a mel spectrogram a few frames at a time. Griffin-Lim turns that into sound.

python examples/speech_synthesis.py spoken
fastseq evaluate openai/whisper-base --test spoken/dates.csv --language en
"""

import argparse
import subprocess
import tempfile
import wave
from pathlib import Path

import numpy as np

import fastseq

RATE = 16_000
WINDOW = 400  # the samples in a frame, as in log_mel
HOP = 160  # and from one frame to the next
MELS = 80
FRAMES = 5  # the frames that one decoder step predicts. Fewer steps make the alignment easier to learn.
STEP = FRAMES * MELS + 1  # a step's values: its frames, and a stop flag that is 1 once the speech is over
STEPS = 72  # 3.6 seconds, which holds any date
CHARACTERS = 20  # and so does a text of this length
HANN = np.hanning(WINDOW + 1)[:-1]


def encode(texts: list[str]) -> np.ndarray:
    return np.array([list(text.ljust(CHARACTERS).encode("ascii")) for text in texts])


def record(text: str) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["espeak-ng", "-v", "en-us", "-z", "-w", f"{folder}/date.wav", text], check=True)
        return fastseq.read_audio(f"{folder}/date.wav")


def steps_of(samples: np.ndarray) -> np.ndarray:
    frames = fastseq.log_mel(samples, MELS, STEPS * FRAMES).T
    is_over = np.arange(STEPS) * FRAMES * HOP >= len(samples)
    return np.column_stack([frames.reshape(STEPS, -1), is_over])  # (STEPS, STEP)


class Speaker(fastseq.BaseModel):
    def __init__(self, width: int = 128) -> None:
        fresh = fastseq.Fresh(width, std=0.05)
        encoder = fastseq.EncoderStack.create(2, width, 4, 2 * width, dropout=0.0, pre_norm=True)
        self.encoder = fastseq.Sequential(fresh.table(128, scale=10), fastseq.SinusoidalPositions(), encoder)
        # The pre-net's dropout blurs the last step, so that the decoder must read the text, and cannot just copy.
        blurred = fresh.affine(STEP, 64), fastseq.ReLU(), fastseq.Dropout(0.5), fresh.affine(64, width)
        self.prenet = fastseq.Sequential(*blurred, fastseq.SinusoidalPositions())
        self.decoder = fastseq.DecoderStack.create(3, width, 4, 4 * width, dropout=0.0, pre_norm=True)
        self.output = fresh.affine(width, STEP)
        self.loss_layer = fastseq.MeanSquaredError()

    def predict(self, ids: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Predicts each of the steps (N, T, STEP) from those before it, and from the characters (N, S)."""
        previous = np.pad(steps[:, :-1], [(0, 0), (1, 0), (0, 0)])
        return self.output.forward(self.decoder.forward(self.prenet.forward(previous), self.encoder.forward(ids)))

    def forward(self, ids: np.ndarray, steps: np.ndarray) -> float:
        return self.loss_layer.forward(self.predict(ids, steps), steps)

    def backward(self, dout: float = 1) -> None:
        dprevious, dtext = self.decoder.backward(self.output.backward(self.loss_layer.backward(dout)))
        self.prenet.backward(dprevious)
        self.encoder.backward(dtext)

    def speak(self, texts: list[str]) -> list[np.ndarray]:
        """Returns a mel spectrogram (frames, MELS) for each text."""
        steps = np.zeros((len(texts), STEPS, STEP), np.float32)
        with fastseq.no_backward(), fastseq.no_dropout(self):
            for t in range(STEPS):
                steps[:, t] = self.predict(encode(texts), steps[:, : t + 1])[:, t]
        steps[:, -1, -1] = 1  # every text stops in the end
        return [own[: np.argmax(own[:, -1] > 0.5) + 1, :-1].reshape(-1, MELS) for own in steps]


def stft(samples: np.ndarray) -> np.ndarray:
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(samples, WINDOW // 2), WINDOW)[:-1:HOP]
    return np.fft.rfft(frames * HANN)  # (frames, frequencies)


def inverse_stft(spectrum: np.ndarray) -> np.ndarray:
    places = (HOP * np.arange(len(spectrum))[:, None] + np.arange(WINDOW)).ravel()
    sums = np.bincount(places, (np.fft.irfft(spectrum) * HANN).ravel())
    weights = np.bincount(places, np.tile(HANN**2, len(spectrum)))
    return (sums / weights.clip(min=0.1))[WINDOW // 2 :][: HOP * len(spectrum)]


def fit_mel_inverse(recordings: list[np.ndarray]) -> np.ndarray:
    """Returns the matrix (MELS + 1, frequencies) that best maps a mel frame, and a 1, to its log-magnitudes."""
    magnitudes = [abs(stft(samples)) for samples in recordings]
    mel = np.vstack([fastseq.log_mel(x, MELS).T[: len(m)] for x, m in zip(recordings, magnitudes, strict=True)])
    return np.linalg.lstsq(np.c_[mel, np.ones(len(mel))], np.log(np.vstack(magnitudes) + 1e-3))[0]


def griffin_lim(magnitudes: np.ndarray) -> np.ndarray:
    """A spectrogram has no phases, so this searches for phases on which the overlapping frames agree."""
    phases = np.random.uniform(0, 2 * np.pi, magnitudes.shape)
    for _ in range(60):
        samples = inverse_stft(magnitudes * np.exp(1j * phases))
        phases = np.angle(stft(samples))
    return samples


def write_wav(path: Path, samples: np.ndarray) -> None:
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((30_000 * samples / abs(samples).max()).astype("<i2").tobytes())


parser = argparse.ArgumentParser(description="Train a Transformer to speak dates.")
parser.add_argument("out", type=Path, help="a new folder, for a WAV file of each unseen date and a table of them")
parser.add_argument("--examples", type=int, default=3200, help="the number of dates to train on")
parser.add_argument("--steps", type=int, default=6000, help="the number of training steps")
args = parser.parse_args()
args.out.mkdir(parents=True)

np.random.seed(0)
days = np.random.permutation(np.arange("1950-01-01", "2030-01-01", dtype="datetime64[D]")).tolist()
dates = [f"{day:%B} {day.day} {day.year}" for day in days]  # such as "March 21 1984"
seen = dates[: args.examples]
unseen = dates[args.examples :][: min(args.examples, 100)]
recordings = [record(text) for text in seen]
targets = np.array([steps_of(samples) for samples in recordings])
batches = [(encode(seen[i : i + 16]), targets[i : i + 16]) for i in range(0, len(seen), 16)]

model = Speaker()
plan = fastseq.TrainingPlan(max_steps=args.steps, schedule="linear", warmup_steps=100, max_grad=1.0, log_every=500)
fastseq.fit(model, fastseq.Muon(model, 0.004), batches, plan)

mel_inverse = fit_mel_inverse(recordings[:100])
for i, mel in enumerate(model.speak(unseen)):
    write_wav(args.out / f"{i}.wav", griffin_lim(np.exp(np.c_[mel, np.ones(len(mel))] @ mel_inverse)))
(args.out / "dates.csv").write_text("audio,text\n" + "".join(f"{i}.wav,{text}\n" for i, text in enumerate(unseen)))
print(f"{len(unseen)} unseen dates are spoken in {args.out}")
