"""Decodes the sound of an audio or video file with PyAV, which carries FFmpeg."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fastseq.backends.contract import Array
from fastseq.data.audio_headers import TAGS, Length, length_of
from fastseq.extras import require
from fastseq.files import StrPath
from fastseq.notices import notify

if TYPE_CHECKING:
    import av

# FFmpeg's names of the formats that may be read. Playlists and scripts, which name other files or URLs, are not here.
FORMATS = "aac,ac3,aiff,amr,asf,au,avi,caf,flac,flv,ircam,matroska,mov,mp3,mpeg,mpegts,nistsphere,ogg,voc,w64,wav,wv"
LOCAL_ONLY = {"format_whitelist": FORMATS, "protocol_whitelist": "none"}  # Python opens the file, and FFmpeg nothing
STATE_THEIR_DURATION = "aiff", "au", "flac", "matroska", "mov"  # for most other formats, FFmpeg estimates it
SKIP_DAMAGE = "matroska", "ogg"
MOST_FRAMING = 1024  # bytes of headers between two packets
DURATION_TOLERANCE = 0.5  # seconds
SHORTEST_GAP = 0.05  # seconds between two frames' times. Less is only rounding.
MOST_GAP_SECONDS = 3600  # in all. A longer jump is a clock that was reset.


class Piece(NamedTuple):
    samples: Array  # (frames, channels), in float32
    rate: int


class AudioFile:
    """The main sound track of an open file. Once `pieces` has ended, `check_whole` says if any of it was missing."""

    def __init__(self, container: "av.container.InputContainer", path: StrPath, length: Length) -> None:
        track = container.streams.best("audio")
        if track is None:
            raise ValueError(f"{path} has no sound track")
        notify(len(container.streams.audio) - 1, "sound track", f"of {path} left out; only the main one is read")
        self._container = container
        self._track = track
        self._path = path
        self._length = length
        self._start = (container.start_time or 0) / 1e6
        self._reached = 0.0  # the time at which the latest packet of any track ends
        self._damaged_at: float | None = None
        self._decoded = 0.0  # seconds
        self._position = -1  # in the file, of the latest packet that gave one
        self._read_since = 0  # the bytes of the packets from there on
        self._skipped_bytes = False  # whether FFmpeg has passed over part of the file
        self.seconds = container.duration / 1e6 if container.duration and length != Length.OPEN else math.inf

    def _note_damage(self) -> None:
        if self._damaged_at is None:
            self._damaged_at = self._decoded

    def _note_gap(self, seconds: float) -> None:
        """In a video or a call's recording, a gap may be meant. Then no bytes are missing, as they are in damage."""
        if self._container.format.name == "flac" or self._skipped_bytes:
            self._note_damage()
        elif self._decoded and seconds > DURATION_TOLERANCE:
            notify(1, "gap", f"in the sound of {self._path} read as silence", f"after {self._decoded:,.1f} s")

    def _note_position(self, position: int | None, size: int) -> None:
        """FFmpeg passes over a damaged part of some formats without an error."""
        if position is not None and position > self._position:
            is_apart = self._position >= 0 and position - self._position > self._read_since + MOST_FRAMING
            self._skipped_bytes |= is_apart and self._container.format.name.startswith(SKIP_DAMAGE)
            self._position = position
            self._read_since = 0
        self._read_since += size

    def _frames(self) -> Iterator["av.AudioFrame"]:
        """Passes over a damaged packet, and goes on with the next."""
        error_type = require("av").FFmpegError
        try:
            for packet in self._container.demux():
                self._note_position(packet.pos, packet.size)
                if packet.pts is not None and (unit := packet.time_base):
                    end = (packet.pts + (packet.duration or 0)) * unit.numerator / unit.denominator
                    self._reached = max(self._reached, end)
                if packet.stream is not self._track:
                    continue
                if packet.is_corrupt and self._length != Length.OPEN:  # whose last packet is just a short one
                    self._note_damage()
                try:
                    yield from self._track.decode(packet)
                except error_type:
                    content = bytes(packet).lstrip(b"\0")
                    if content and not content.startswith(TAGS):
                        self._note_damage()
        except error_type:
            self._note_damage()

    def pieces(self) -> Iterator[Piece]:
        """Where the track starts late or has a gap, this adds silence, so that times are those of the video."""
        av = require("av")
        expected = self._start
        gaps = 0.0
        form = None
        for frame in self._frames():
            rate = frame.sample_rate
            channels = frame.layout.nb_channels
            if form != (form := (frame.format.name, frame.layout.name, rate)):  # which may change within a broadcast
                to_floats = av.AudioResampler("flt")
            time = expected if frame.time is None else frame.time
            if SHORTEST_GAP < time - expected <= MOST_GAP_SECONDS - gaps:
                gaps += time - expected
                self._note_gap(time - expected)
                silence = np.broadcast_to(np.float32(0), (round((time - expected) * rate), channels))
                yield from (Piece(silence[start : start + rate], rate) for start in range(0, len(silence), rate))
            expected = time + frame.samples / rate
            self._decoded += frame.samples / rate
            for converted in to_floats.resample(frame):
                yield Piece(converted.to_ndarray().reshape(-1, channels), rate)

    def _is_shorter_than_stated(self) -> bool:
        name = self._container.format.name.partition(",")[0]
        has_mp3_header = name == "mp3" and self._start > 0  # the header that has the duration also has this delay
        is_stated = math.isfinite(self.seconds) and (name in STATE_THEIR_DURATION or has_mp3_header)
        return is_stated and self._reached < self.seconds - DURATION_TOLERANCE

    def check_whole(self) -> None:
        if self._length == Length.OVERRUN:
            raise ValueError(
                f"only the first {self._decoded:,.1f} s of {self._path} can be read, as when files were joined or a "
                "header was never finished"
            )
        if self._length == Length.CUT or self._is_shorter_than_stated():
            raise ValueError(f"{self._path} is cut short: it ends after {self._decoded:,.1f} s")
        if self._damaged_at is not None:
            raise ValueError(f"{self._path} is damaged after {self._damaged_at:,.1f} s, so some of it is missing")


@contextmanager
def open_audio_file(path: StrPath) -> Iterator[AudioFile]:
    av = require("av")
    with Path(path).open("rb") as file:
        length = length_of(file)
        options = LOCAL_ONLY | ({"ignore_length": "1"} if length == Length.OPEN else {})
        try:
            container = av.open(file, "r", container_options=options)
        except (av.FFmpegError, OSError):  # the second comes from a seek that the damaged file asks for
            raise ValueError(
                f"{path} cannot be read as audio or video: it is damaged, or it is not a recording such as WAV, MP3, "
                "M4A, MP4 or WebM. Playlists are not followed"
            ) from None
        with container:
            yield AudioFile(container, path, length)
