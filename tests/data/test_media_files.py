"""Pictures and recordings, as people have them."""

import numpy as np
import pytest
import soundfile
from PIL import Image
from scipy.signal import resample_poly

import fastseq
from fastseq.data import audio, images
from tests.helpers import assert_close
from tests.models.test_media import recorded

RGB = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
GREY = RGB[:, :, 0]


def through_a_file(image, path, **options):
    image.save(path, **options)
    return fastseq.read_image(path)


def test_a_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera lay on its side
    assert np.array_equal(through_a_file(Image.fromarray(np.rot90(RGB)), tmp_path / "a.png", exif=exif), RGB)
    assert through_a_file(Image.fromarray(np.rot90(RGB)), tmp_path / "a.jpg", exif=exif).shape == RGB.shape


@pytest.mark.parametrize("values", [GREY, GREY.astype(np.uint16) * 257])
def test_grey_of_any_depth_fills_three_channels(values, tmp_path):
    assert np.array_equal(through_a_file(Image.fromarray(values), tmp_path / "a.png"), np.dstack([GREY] * 3))


def test_what_is_transparent_is_white(tmp_path):
    opaque = GREY > 100
    found = through_a_file(Image.fromarray(np.dstack([RGB, opaque * np.uint8(255)])), tmp_path / "a.png")
    assert np.array_equal(found, np.where(opaque[:, :, None], RGB, 255))
    palette = Image.fromarray(opaque.astype(np.uint8)).convert("P")
    assert (through_a_file(palette, tmp_path / "b.png", transparency=0)[~opaque] == 255).all()


def test_a_picture_that_cannot_be_read_is_named(tmp_path, monkeypatch):
    path = tmp_path / "a.png"
    Image.fromarray(RGB).save(path)
    whole = path.read_bytes()
    for content in b"", b"%!PS-Adobe-3.0 EPSF-3.0\n", whole[:60]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"a\.png cannot be read as an image"):
            fastseq.read_image(path)
    monkeypatch.setattr(images, "MAX_PIXELS", 34)
    with pytest.raises(ValueError, match="more than 34 pixels"):
        through_a_file(Image.fromarray(RGB), path)


@pytest.mark.parametrize("rate", [8000, 16_000, 22_050, 44_100, 48_000])
@pytest.mark.parametrize("block", [100, 1 << 20])
def test_blocks_of_any_rate_join_as_the_whole_would(rate, block, tmp_path, monkeypatch):
    monkeypatch.setattr(audio, "BLOCK_VALUES", block)
    stereo = np.random.uniform(-1, 1, (5003, 2)).astype(np.float32)
    soundfile.write(tmp_path / "a.wav", stereo, rate, "FLOAT")
    samples = fastseq.read_audio(tmp_path / "a.wav")
    assert samples.dtype == np.float32
    assert_close(samples, resample_poly(stereo.mean(axis=1), 16_000, rate))


def test_a_recording_that_cannot_be_read_is_named(tmp_path):
    path = tmp_path / "a.wav"
    path.write_bytes(b"RIFF nothing")
    with pytest.raises(ValueError, match=r"a\.wav cannot be read as audio"):
        fastseq.read_audio(path)
    for samples, rate, message in ([np.nan], 16_000, "NaN"), ([0.0], 1, "the sample rate of"):
        soundfile.write(path, samples, rate, "FLOAT")
        with pytest.raises(ValueError, match=message):
            fastseq.read_audio(path)
    soundfile.write(path, [], 44_100)
    assert fastseq.read_audio(path).shape == (0,)


def test_log_mel_gives_the_recorded_features(compiled):
    r = recorded("whisper")
    features = fastseq.log_mel(r["samples"])
    assert_close(features[:, :16], r["their first features"], 1e-4)
    assert features.shape == (80, 3000) and (features[:, 15:] == features.min()).all()
    with pytest.raises(ValueError, match=r"12 frames hold 0\.12 s"):
        fastseq.log_mel(r["samples"], 80, 12)


def test_sound_that_libsndfile_would_pass_over_is_an_error(tmp_path):
    noise = np.random.uniform(-0.5, 0.5, 48_000)
    for name in "a.mp3", "a.ogg", "a.wav":
        soundfile.write(path := tmp_path / name, noise, 16_000)
        assert len(fastseq.read_audio(path)) == len(noise)
        whole = path.read_bytes()
        path.write_bytes(whole[:4] + bytes(4) + whole[8:40] + bytes(4) + whole[44:] if name == "a.wav" else 2 * whole)
        with pytest.raises(ValueError, match=r"only the first [03] s"):
            fastseq.read_audio(path)
