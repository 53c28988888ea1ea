"""Whisper's input features: a log-mel spectrogram with 100 frames per second."""

from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.data.audio import MAX_AMPLITUDE, SPEECH_RATE

WINDOW = 400  # samples in a frame
HOP = 160  # samples from one frame to the next
MIN_POWER = 1e-10
LOG_RANGE = 8  # the dynamic range that is kept below the peak power, in factors of 10
# Slaney's mel scale is linear up to the knee, and logarithmic above it.
KNEE_HERTZ = 1000
KNEE_MEL = 15
LOG_STEP = np.log(6.4) / 27


@lru_cache(4)
def _mel_filters(n_mels: int) -> Array:
    """Returns the mel filterbank, (frequencies, n_mels), whose triangular filters have equal areas."""
    mels = np.linspace(0, KNEE_MEL + np.log(SPEECH_RATE / 2 / KNEE_HERTZ) / LOG_STEP, n_mels + 2)
    corners = KNEE_HERTZ * np.where(mels < KNEE_MEL, mels / KNEE_MEL, np.exp(LOG_STEP * (mels - KNEE_MEL)))
    hertz = np.fft.rfftfreq(WINDOW, 1 / SPEECH_RATE)[:, None]
    rising = (hertz - corners[:-2]) / (corners[1:-1] - corners[:-2])
    falling = (corners[2:] - hertz) / (corners[2:] - corners[1:-1])
    return (np.minimum(rising, falling).clip(min=0) * 2 / (corners[2:] - corners[:-2])).astype(np.float32)


def log_mel(samples: ArrayLike, n_mels: int = 80, n_frames: int = 3000) -> Array:
    """Compute the log-mel spectrogram that `Whisper` takes as input.

    Parameters
    ----------
    samples : array of shape (samples,)
        Mono audio at 16 kHz, as from `read_audio`. It must fit in `n_frames`, and is padded with silence to fill them.
    n_mels : int, default 80
        The number of mel frequency bands.
    n_frames : int, default 3000
        The number of frames, at 100 a second. The default holds 30 seconds.

    Returns
    -------
    float32 array of shape (n_mels, n_frames)
        The values run from about -1 to 1.

    Examples
    --------
    >>> fastseq.log_mel(np.sin(np.arange(16000) / 5)).shape
    (80, 3000)
    """
    samples = checks.floats("samples", samples, ("samples",))
    filters = _mel_filters(checks.whole_number("n_mels", n_mels, 1, 1024))
    limit = HOP * checks.whole_number("n_frames", n_frames, 1, 1_000_000)
    if len(samples) > limit:
        raise ValueError(
            f"samples lasts {len(samples) / SPEECH_RATE:.2f} s, but {n_frames:,} frames hold {limit / SPEECH_RATE:g} s"
        )
    if not (np.abs(samples) <= MAX_AMPLITUDE).all():
        raise ValueError("samples holds NaN, or values far outside -1 to 1")
    padded = np.pad(np.pad(samples, (0, limit - len(samples))), WINDOW // 2, "reflect")
    used_frames = min((len(samples) + WINDOW // 2) // HOP + 1, n_frames)  # the later frames are all zeros
    frames = sliding_window_view(padded, WINDOW)[::HOP][:used_frames] * np.hanning(WINDOW + 1)[:-1]
    spectrum = np.fft.rfft(frames)
    power = (spectrum.real**2 + spectrum.imag**2).astype(np.float32)
    log_power = np.full((n_mels, n_frames), np.log10(MIN_POWER), np.float32)
    log_power[:, :used_frames] = np.log10(backend_for(power).affine_forward(power, filters, None).clip(min=MIN_POWER)).T
    return log_power.clip(min=log_power.max() - LOG_RANGE) / 4 + 1
