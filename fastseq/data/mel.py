"""Whisper's features: the loudness in bands that are spaced as the ear hears them, a hundred times a second."""

from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.data.audio import LOUDEST, SPEECH_RATE

WINDOW = 400  # samples in a frame
HOP = 160  # from one frame to the next
QUIETEST = 1e-10
DECADES = 8  # of power that are kept, below the loudest
# Slaney's scale is a line up to the knee, and a logarithm after it.
KNEE_HERTZ = 1000
KNEE_MEL = 15
LOG_STEP = np.log(6.4) / 27


@lru_cache(4)
def _bands(n_mels: int) -> Array:
    """(frequencies, n_mels): triangles of equal area"""
    mels = np.linspace(0, KNEE_MEL + np.log(SPEECH_RATE / 2 / KNEE_HERTZ) / LOG_STEP, n_mels + 2)
    corners = KNEE_HERTZ * np.where(mels < KNEE_MEL, mels / KNEE_MEL, np.exp(LOG_STEP * (mels - KNEE_MEL)))
    hertz = np.fft.rfftfreq(WINDOW, 1 / SPEECH_RATE)[:, None]
    rising = (hertz - corners[:-2]) / (corners[1:-1] - corners[:-2])
    falling = (corners[2:] - hertz) / (corners[2:] - corners[1:-1])
    return (np.minimum(rising, falling).clip(min=0) * 2 / (corners[2:] - corners[:-2])).astype(np.float32)


def log_mel(samples: ArrayLike, n_mels: int = 80, n_frames: int = 3000) -> Array:
    """Samples at 16 kHz -> (n_mels, n_frames), from about -1 to 1. Silence fills the frames that are left over."""
    samples = checks.floats("samples", samples, ("samples",))
    bands = _bands(checks.whole_number("n_mels", n_mels, 1, 1024))
    room = HOP * checks.whole_number("n_frames", n_frames, 1, 1_000_000)
    if len(samples) > room:
        raise ValueError(
            f"samples lasts {len(samples) / SPEECH_RATE:.2f} s, but {n_frames:,} frames hold {room / SPEECH_RATE:g} s"
        )
    if not (np.abs(samples) <= LOUDEST).all():
        raise ValueError("samples holds NaN, or values far outside -1 to 1")
    padded = np.pad(np.pad(samples, (0, room - len(samples))), WINDOW // 2, "reflect")
    heard = min((len(samples) + WINDOW // 2) // HOP + 1, n_frames)  # the later frames are all zeros
    frames = sliding_window_view(padded, WINDOW)[::HOP][:heard] * np.hanning(WINDOW + 1)[:-1]
    spectrum = np.fft.rfft(frames)
    power = (spectrum.real**2 + spectrum.imag**2).astype(np.float32)
    decades = np.full((n_mels, n_frames), np.log10(QUIETEST), np.float32)
    decades[:, :heard] = np.log10(backend_for(power).affine_forward(power, bands, None).clip(min=QUIETEST)).T
    return decades.clip(min=decades.max() - DECADES) / 4 + 1
