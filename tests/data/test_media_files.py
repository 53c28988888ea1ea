"""Images as people have them, and Whisper's features."""

import numpy as np
import pytest
from PIL import Image

import fastseq
from fastseq.data import images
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


def test_log_mel_gives_the_recorded_features(compiled):
    r = recorded("whisper")
    features = fastseq.log_mel(r["samples"])
    assert_close(features[:, :16], r["their first features"], 1e-4)
    assert features.shape == (80, 3000) and (features[:, 15:] == features.min()).all()
    with pytest.raises(ValueError, match=r"12 frames hold 0\.12 s"):
        fastseq.log_mel(r["samples"], 80, 12)
