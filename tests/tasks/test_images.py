"""From picture files to labels and boxes, in Python and by command."""

import shutil

import numpy as np
import pytest
from PIL import Image

import fastseq
from fastseq import Detector, ImageClassifier
from fastseq.cli import main
from fastseq.tasks import meter
from fastseq.tasks.finetuning import images
from tests.helpers import assert_close
from tests.models.test_media import recorded
from tests.models.test_pretrained import SAVED

VIT = str(SAVED / "vit")
DETR = str(SAVED / "detr")
COLOURS = {"blue": [0, 0, 200], "red": [200, 0, 0], "緑": [0, 200, 0]}


@pytest.fixture
def folder(tmp_path):
    for label, colour in COLOURS.items():
        (tmp_path / "pictures" / label).mkdir(parents=True)
        for i in range(8):
            pixels = np.random.randint(0, 50, (9 + i, 12, 3)) + colour
            Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / "pictures" / label / f"{i}.PNG")
    for stray in ".DS_Store", "red/._0.png", "red/notes.txt":
        (tmp_path / "pictures" / stray).write_text("no picture")
    return tmp_path / "pictures"


def run(capsys, *words):
    status = main(list(map(str, words)))
    out, err = capsys.readouterr()
    return status, [line.split("\t") for line in out.splitlines()], err


@pytest.mark.parametrize(("kind", "name"), [(ImageClassifier, "vit"), (Detector, "detr")])
def test_a_picture_becomes_the_recorded_pixels(kind, name):
    r = recorded(name)
    assert_close(kind.load(SAVED / name).pixels(r["picture"]), r["its pixels"])


def test_a_detection_is_a_guess_in_the_pictures_own_pixels(compiled):
    detector = Detector.load(DETR)
    r = recorded("detr")
    scores, boxes = detector.model.predict(r["its pixels"][None])
    probabilities = fastseq.softmax(scores[0])[:, :-1]
    x, y, width, height = boxes[0, probabilities.max(axis=1).argmax()] * [9, 17, 9, 17]
    found = detector.detect(r["picture"], 0)
    assert found[0].label == f"LABEL_{probabilities.argmax() % 3}" and len(found) == 5
    assert_close(found[0].box, [x - width / 2, y - height / 2, x + width / 2, y + height / 2])
    assert detector.detect(r["picture"], found[2].probability) == found[:2]
    assert detector.pixels(np.zeros((1, 900), np.uint8)).shape == (3, 1, 20)


def test_drawing_marks_a_copy():
    image = Image.new("RGB", (200, 100))
    box = fastseq.tasks.vision.detector.Box(20, 30, 150, 90)
    drawn = np.asarray(Detector.draw(image, [("cat", 0.9, box)]))
    assert drawn[90, 20:151].any(axis=1).all() and not drawn[60, 21:150].any() and not np.asarray(image).any()


@pytest.mark.parametrize("pictures", ["a.png", np.zeros((4, 4, 3), np.uint8), Image.new("L", (2, 2))])
def test_one_picture_is_not_taken_for_a_list(pictures):
    with pytest.raises(TypeError, match="brackets"):
        ImageClassifier.load(VIT).classify(pictures)


def test_classify_names_a_bad_file_goes_on_and_fails(folder, capsys, monkeypatch, compiled):
    monkeypatch.setattr(meter, "SECONDS_BETWEEN", 0)
    odd = shutil.copy(folder / "red/0.PNG", folder / "a\tb.png")
    status, rows, err = run(
        capsys, "classify", VIT, folder / "red/notes.txt", "--top", 2, odd, "absent.png", folder / "red"
    )
    assert status == 1 and "notes.txt cannot be read" in err and "absent.png" in err and "10 of 11 files" in err
    (best,) = ImageClassifier.load(VIT).rank([odd], 2)
    assert len(rows) == 9 and rows[0][0].endswith(r"a\tb.png") and rows[0][1::2] == [x.label for x in best]
    assert_close(list(map(float, rows[0][2::2])), [x.probability for x in best], 1e-4)


def test_detect_draws_each_picture_and_writes_over_none(folder, capsys, compiled):
    files = [folder / "red/0.PNG", folder / "blue/0.PNG", shutil.copy(folder / "red/1.PNG", folder / "0.boxes.jpg")]
    before = files[2].read_bytes()
    status, rows, _ = run(capsys, "detect", DETR, *files, "--threshold", 0, "--out", folder)
    assert status == 0 and np.shape(rows) == (15, 7) and files[2].read_bytes() == before
    assert len(list(folder.glob("*.jpg"))) == 4
    for out, status in (files[0], 1), (files[1], 1), (folder / "one.png", 0), (folder / "one.png", 0):
        assert run(capsys, "detect", DETR, files[0], "--out", out)[0] == status
    for _ in range(2):
        run(capsys, "detect", DETR, folder / "red", "--out", folder / "red")
    assert len(list(folder.glob("red/*.jpg"))) == 8
    assert fastseq.read_image(folder / "one.png").shape == (9, 12, 3)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_finetune_learns_a_folder_and_its_result_is_scored_and_exported(
    method, folder, tmp_path, capsys, monkeypatch, compiled
):
    monkeypatch.setattr(images, "MAX_CACHED_BYTES", 1000)
    out = tmp_path / "out"
    (folder / "red/cut.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.raises(ValueError, match=r"cut\.jpg"):
        fastseq.finetune(VIT, folder, out, progress=False)
    options = "--train", folder, "--out", out, "--method", method, "--lr", 0.02, "--max-steps", 40
    status, _, err = run(capsys, "finetune", VIT, *options)
    assert status == 1 and "cut.jpg" in err and f"wrote {out}" in err
    (folder / "red/cut.jpg").unlink()
    status, rows, _ = run(capsys, "evaluate", out, "--test", folder)
    assert status == 0 and "accuracy 100.00%" in rows[0][0] and "24 examples" in rows[0][0]
    assert run(capsys, "export", out, "--out", tmp_path / "exported")[0] == 0
    exported = ImageClassifier.load(tmp_path / "exported")
    assert [x.label for x in exported.classify([folder / label / "3.PNG" for label in COLOURS])] == list(COLOURS)
    assert exported.model.preprocessing["image_mean"] == [0.4, 0.5, 0.6]


def test_each_command_says_what_a_model_of_another_kind_is_for(folder, tmp_path, capsys):
    out = "--out", tmp_path / "out"
    for split in "train", "val":
        shutil.copytree(folder, tmp_path / "splits" / split)
    (folder / "phone").mkdir()
    (folder / "phone/a.HEIC").write_text("unread")
    for words, message in [
        (["finetune", VIT, "--train", tmp_path / "splits", *out], "is not a class"),
        (["finetune", VIT, "--train", folder, *out], "no image of the class 'phone'"),
        (["classify", VIT, "--top", 2, "--", "-a.png"], "-a.png: No such file"),
        (["generate", VIT, "--prompt", "a"], "`classify`"),
        (["classify", DETR, folder], "`detect`"),
        (["detect", SAVED / "whisper", folder], "`transcribe`"),
        (["transcribe", SAVED / "gpt2", "a.wav"], "needs a speech recogniser"),
        (["classify", VIT], "name their files"),
        (["finetune", DETR, "--train", folder, *out], "fit does"),
        (["finetune", SAVED / "masked", "--train", folder, *out], "learns from a file of examples"),
        (["finetune", VIT, "--train", folder / "red", *out], "has no class"),
    ]:
        status, _, err = run(capsys, *words)
        assert status == 1 and message in err
