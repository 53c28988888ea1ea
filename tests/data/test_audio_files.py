"""Recordings as people have them: in any format, cut short, joined or mislabelled."""

import http.server
import os
import threading
from contextlib import suppress

import av
import numpy as np
import pytest
import soundfile

import fastseq
from fastseq.data import audio

RATE = 48_000
CODECS = {"mp3": "libmp3lame", "m4a": "aac", "mp4": "aac", "aac": "aac", "webm": "libopus", "mkv": "flac"}


def sweep(rate, seconds=3):
    """Its pitch rises, so a shift in time shows."""
    times = np.arange(round(seconds * rate)) / rate
    return (0.4 * np.sin(2 * np.pi * (200 + 100 * times) * times)).astype(np.float32)


def write(path, samples, rate=RATE, *, delay=0, video_seconds=0, tracks=1, **options):
    """Writes mono samples in the format that the name says. They start `delay` seconds into any video."""
    if (codec := CODECS.get(path.suffix[1:])) is None:
        soundfile.write(path, samples, rate)
        return path
    with av.open(path, "w", options=options) as file:
        video = (
            file.add_stream("libvpx" if codec == "libopus" else "mpeg4", 5, width=16, height=16)
            if video_seconds
            else None
        )
        for track in [file.add_stream(codec, RATE, layout="mono") for _ in range(tracks)]:
            frame = av.AudioFrame.from_ndarray(np.asarray(samples, np.float32)[None], "flt", "mono")
            frame.sample_rate = rate
            frame.pts = delay * rate
            file.mux([*track.encode(frame), *track.encode(None)])
        for i in range(5 * video_seconds):
            image = av.VideoFrame.from_ndarray(np.full((16, 16, 3), i, np.uint8))
            image.pts = i
            file.mux(video.encode(image))
        file.mux(video.encode(None) if video else [])
    return path


def read_until_error(path):
    blocks = []
    with pytest.raises(ValueError) as error, audio.open_audio(path, 16_000) as stream:
        blocks.extend(stream.blocks)
    return sum(map(len, blocks)) / 16_000, str(error.value)


def assert_is_the_sweep(samples, seconds=3):
    wanted = sweep(16_000, seconds)
    assert samples.dtype == np.float32 and abs(len(samples) - len(wanted)) < 800
    assert np.corrcoef(samples[: len(wanted) - 800], wanted[:-800])[0, 1] > 0.98


@pytest.mark.parametrize("suffix", ["wav", "aiff", "au", "caf", "flac", "ogg", "mp3", "m4a", "mp4", "webm", "mkv"])
def test_every_format_gives_the_same_sound(suffix, tmp_path):
    """A video may go on after its sound."""
    options = {"video_seconds": 5} if suffix in ("mp4", "webm", "mkv") else {}
    path = write(tmp_path / f"a.{suffix}", sweep(RATE), **options)
    assert path.suffix in audio.SUFFIXES
    assert_is_the_sweep(fastseq.read_audio(path))
    assert_is_the_sweep(fastseq.read_audio(path.rename(tmp_path / "http: %d 猫.WAV")))


@pytest.mark.parametrize("rate", [8000, 16_000, 22_050, 44_100])
@pytest.mark.parametrize("block", [100, 1 << 20])
def test_blocks_of_any_rate_join_without_a_seam(rate, block, tmp_path, monkeypatch):
    monkeypatch.setattr(audio, "BLOCK_VALUES", block)
    stereo = np.outer(sweep(rate, 1), [1.5, 0.5])
    soundfile.write(tmp_path / "a.wav", stereo, rate, "FLOAT")
    from_array = np.concatenate(list(audio.audio_from_array(stereo, rate, 16_000).blocks))
    for samples in fastseq.read_audio(tmp_path / "a.wav"), from_array:
        np.testing.assert_allclose(samples[50:-50], sweep(16_000, 1)[50:-50], atol=1e-3)


@pytest.mark.parametrize("signs", [[1, -1], [1, 1], [1, -1, -1, 1, 1, -1, 1, -1]])
def test_an_inverted_channel_does_not_cancel_the_others(signs, tmp_path):
    soundfile.write(tmp_path / "a.wav", np.outer(sweep(16_000), signs), 16_000, "FLOAT")
    np.testing.assert_allclose(fastseq.read_audio(tmp_path / "a.wav"), sweep(16_000), atol=1e-6)


@pytest.mark.parametrize("suffix", ["wav", "aiff", "au", "caf", "flac", "ogg", "mp3", "m4a", "webm", "mkv"])
def test_a_file_that_is_cut_short_gives_what_it_has_and_then_an_error(suffix, tmp_path):
    options = (
        {"movflags": "faststart"} if suffix == "m4a" else {}
    )  # or the index is at the end, and nothing is readable
    path = write(tmp_path / f"a.{suffix}", np.random.uniform(-0.5, 0.5, 4 * RATE), **options)
    os.truncate(path, path.stat().st_size * 3 // 4)
    seconds, message = read_until_error(path)
    assert 2.5 < seconds < 3.2 and (f"a.{suffix} is cut short" in message or "is damaged after" in message)


def test_the_sound_after_a_damaged_part_is_read_too(tmp_path):
    path = write(tmp_path / "a.flac", np.random.uniform(-0.5, 0.5, 4 * RATE))
    whole = path.read_bytes()
    path.write_bytes(whole[:100_000] + bytes(30_000) + whole[130_000:])
    seconds, message = read_until_error(path)
    assert seconds == pytest.approx(4, abs=0.1) and "is damaged after 1." in message


@pytest.mark.parametrize("stated", [0, 32_000, 0x7FFFF000, 0xFFFFFFFF])
def test_a_wav_with_a_stale_length_is_read_to_its_end(stated, tmp_path):
    whole = write(path := tmp_path / "a.wav", sweep(RATE)).read_bytes()
    path.write_bytes(whole[:40] + stated.to_bytes(4, "little") + whole[44:])
    assert_is_the_sweep(fastseq.read_audio(path))


@pytest.mark.parametrize(
    ("suffix", "tag"),
    [
        ("wav", b"LIST" + (4004).to_bytes(4, "little") + b"INFOINAM" + (3992).to_bytes(4, "little") + b"\xff" * 3992),
        ("wav", b"TAG" + b"\xe9" * 125),
        ("mp3", b"TAG" + b"\xe9" * 125),
        ("mp3", b"APETAGEX" + bytes(500)),
        ("mp3", bytes(3000)),
    ],
    ids=lambda value: repr(value[:4]),
)
def test_metadata_at_the_end_is_neither_sound_nor_damage(suffix, tag, tmp_path):
    clean = fastseq.read_audio(path := write(tmp_path / f"a.{suffix}", sweep(RATE)))
    path.write_bytes(path.read_bytes() + tag)
    samples = fastseq.read_audio(path)
    assert len(samples) - len(clean) < 100 and np.array_equal(samples[:47_000], clean[:47_000])


def test_joined_files_are_read_whole_or_give_an_error(tmp_path):
    for suffix in "mp3", "ogg", "wav", "aiff":
        path = write(tmp_path / f"a.{suffix}", sweep(RATE))
        path.write_bytes(2 * path.read_bytes())
        if suffix in ("mp3", "ogg"):
            assert len(fastseq.read_audio(path)) / 16_000 == pytest.approx(6, abs=0.1)
        else:
            assert "only the first 3.0 s" in read_until_error(path)[1]


def test_a_sound_track_that_starts_late_keeps_the_times_of_its_video(tmp_path):
    samples = fastseq.read_audio(write(tmp_path / "a.mkv", sweep(RATE), delay=2, video_seconds=5))
    assert not samples[:31_900].any()
    assert_is_the_sweep(samples[32_000:])


@pytest.mark.parametrize("suffix", ["webm", "ogg"])
def test_a_hole_that_ffmpeg_passes_over_is_damage(suffix, tmp_path):
    path = write(tmp_path / f"a.{suffix}", 0.1 * np.random.randn(12 * RATE))
    data = bytearray(path.read_bytes())
    data[len(data) // 4 : len(data) // 3] = bytes(len(data) // 3 - len(data) // 4)
    path.write_bytes(data)
    seconds, message = read_until_error(path)
    assert seconds > 11 and "is damaged" in message


def test_joined_mp4_files_give_an_error(tmp_path):
    path = write(tmp_path / "a.m4a", sweep(RATE))
    path.write_bytes(2 * path.read_bytes())
    assert "files were joined" in read_until_error(path)[1]


def test_other_sound_tracks_are_reported(tmp_path):
    with pytest.warns(fastseq.TextWarning, match="1 sound track of .* left out"):
        fastseq.read_audio(write(tmp_path / "a.mkv", sweep(RATE), tracks=2))


def test_a_recording_that_cannot_be_read_is_named(tmp_path):
    path = tmp_path / "a.wav"
    for content in b"", b"RIFF nothing", b"OggS\0":
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"a\.wav cannot be read as audio"):
            fastseq.read_audio(path)
    for samples, rate, message in ([np.nan], 16_000, "NaN"), ([0.0], 1, "the sample rate of"):
        soundfile.write(path, samples, rate, "FLOAT")
        with pytest.raises(ValueError, match=message):
            fastseq.read_audio(path)
    soundfile.write(path, [], 44_100)
    assert fastseq.read_audio(path).shape == (0,)
    with pytest.raises(ValueError, match="has no sound track"):
        fastseq.read_audio(write(tmp_path / "a.mp4", [], video_seconds=1, tracks=0))


@pytest.mark.parametrize("suffix", ["wav", "aiff", "ogg", "mp3", "m4a", "webm"])
def test_random_damage_gives_sound_or_a_clear_error(suffix, tmp_path):
    whole = np.fromfile(path := write(tmp_path / f"a.{suffix}", sweep(RATE, 0.3)), np.uint8)
    random = np.random.default_rng(0)
    for _ in range(40):
        damaged = whole.copy()
        damaged[random.integers(-600, 600, 6) // random.choice([1, 10])] = random.integers(0, 256, 6)
        damaged.tofile(path)
        try:
            assert np.isfinite(fastseq.read_audio(path)).all()
        except ValueError as error:
            assert path.name in str(error)


@pytest.fixture
def server(tmp_path):
    """Serves the folder on this machine, and lists the paths that it was asked for."""
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            with suppress(ConnectionError):
                super().__init__(*arguments, directory=tmp_path)

        def log_message(self, *_):
            asked.append(self.path)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as served:
        threading.Thread(target=served.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{served.server_port}", asked
        served.shutdown()


def test_no_url_or_playlist_is_followed(server, tmp_path, monkeypatch):
    url, asked = server
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a.mp3", sweep(RATE))
    hls = "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{}\n#EXT-X-ENDLIST\n"
    lists = {"list.m3u8": hls, "list.ffconcat": "ffconcat version 1.0\nfile '{}'\n"}
    for name, content in lists.items():
        (tmp_path / name).write_text(content.format("a.mp3"))
        with av.open(name) as followed:  # FFmpeg by itself does follow them
            assert next(followed.decode(audio=0)).samples
        for target in "a.mp3", tmp_path / "a.mp3", f"{url}/a.mp3":
            for path in tmp_path / name, tmp_path / "disguised.mp3":
                path.write_text(content.format(target))
                with pytest.raises(ValueError, match="Playlists are not followed"):
                    fastseq.read_audio(path)
    for name in f"{url}/a.mp3", "file:a.mp3", "concat:a.mp3|a.mp3":
        with pytest.raises(OSError):
            fastseq.read_audio(name)
    assert not asked
