"""Real checkpoints beside `transformers`, from the file on. They also need scikit-image's photographs, or espeak-ng."""

import difflib
import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image
from safetensors.numpy import load_file, save_file

import fastseq
from tests.data.test_audio_files import write
from tests.helpers import from_hub
from tests.models.test_hub_models import assert_relative

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

VIT = "google/vit-base-patch16-224"
WHISPER = "openai/whisper-tiny"
DETR = "facebook/detr-resnet-50"
PHOTOS = "chelsea.png", "astronaut.png", "coffee.png", "rocket.jpg", "camera.png", "motorcycle_left.png"
SUBJECTS = "The doctor", "My brother", "A student", "The teacher", "Our neighbor", "The president", "Her mother"
DEEDS = [
    "went to the market in the morning",
    "is reading a book about history",
    "likes to play music on the weekend",
    "will travel to the city next year",
    "has a very important question",
    "was waiting at the station for an hour",
]


@pytest.fixture
def photos():
    return [Path(pytest.importorskip("skimage").__file__).parent / "data" / name for name in PHOTOS]


@pytest.fixture
def say(tmp_path):
    if shutil.which("espeak-ng") is None:
        pytest.skip("espeak-ng is not installed")

    def speak(text, voice="en-us"):
        subprocess.run(["espeak-ng", "-v", voice, "-s", "150", "-w", tmp_path / "said.wav", text], check=True)
        return tmp_path / "said.wav"

    return speak


@torch.inference_mode()
def test_vit_gives_the_same_top_five(photos, compiled):
    ours = fastseq.ImageClassifier.load(from_hub(VIT))
    theirs = transformers.ViTForImageClassification.from_pretrained(VIT)
    processor = transformers.ViTImageProcessorPil.from_pretrained(VIT)
    pixels = processor([Image.open(path).convert("RGB") for path in photos], return_tensors="pt").pixel_values
    scores = theirs(pixels).logits
    assert_relative(ours.model.predict(pixels.numpy()), scores.numpy())
    best = [[theirs.config.id2label[i] for i in row] for row in scores.topk(5).indices.tolist()]
    assert [[x.label for x in row] for row in ours.rank(photos, 5)] == best


def detr_without_timm(folder):
    """The published weights, batch norms and all, in transformers' own ResNet."""
    files = fastseq.io.hub.ModelFiles(DETR)
    config = json.loads(files.get("config.json").read_text())
    config |= {"backbone": None, "backbone_config": {"model_type": "resnet", "out_features": ["stage4"]}}
    (folder / "config.json").write_text(json.dumps(config | {"use_timm_backbone": False}))

    def renamed(key):
        key = re.sub(r"model\.layer(\d)", lambda x: f"model.encoder.stages.{int(x[1]) - 1}.layers", key)
        key = re.sub(r"model\.(conv|bn)1", r"model.embedder.embedder.\1", key)
        key = re.sub(r"\.(conv|bn)(\d)", lambda x: f".layer.{int(x[2]) - 1}.{x[1]}", key)
        key = key.replace("downsample.0", "shortcut.conv").replace("downsample.1", "shortcut.bn")
        return key.replace(".conv.", ".convolution.").replace(".bn.", ".normalization.")

    tensors = {renamed(key): x for key, x in load_file(files.get("model.safetensors")).items() if "tracked" not in key}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    model, report = transformers.DetrForObjectDetection.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


@torch.inference_mode()
def test_detr_gives_the_same_boxes(photos, tmp_path, compiled):
    ours = fastseq.Detector.load(from_hub(DETR))
    theirs = detr_without_timm(tmp_path)
    processor = transformers.DetrImageProcessorPil.from_pretrained(DETR)
    boxes = 0
    for path in photos:
        image = Image.open(path).convert("RGB")
        pixels = processor(image, return_tensors="pt").pixel_values
        out = theirs(pixels)
        (wanted,) = processor.post_process_object_detection(out, 0.5, [image.size[::-1]])
        order = wanted["scores"].argsort(descending=True)
        found = ours.detect(path, 0.5)
        assert [x.label for x in found] == [theirs.config.id2label[i] for i in wanted["labels"][order].tolist()]
        assert np.abs(np.reshape([x.box for x in found], (-1, 4)) - wanted["boxes"][order].numpy()).max(initial=0) < 0.1
        boxes += len(found)
    assert boxes > len(photos)

    # The rocket is the worst case: there, PyTorch's float32 boxes are 1.1e-4 from its float64 ones.
    pixels = ours.pixels(photos[PHOTOS.index("rocket.jpg")])[None]
    exact = theirs.double()(torch.from_numpy(pixels).double())
    guesses = ours.model.predict(pixels)
    assert_relative(guesses.scores, exact.logits.numpy())
    assert_relative(guesses.boxes, exact.pred_boxes.numpy())


@torch.inference_mode()
def test_whisper_gives_the_same_words(say, compiled):
    ours = fastseq.Transcriber.load(from_hub(WHISPER))
    theirs = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    processor = transformers.WhisperProcessor.from_pretrained(WHISPER)
    texts = [(f"{subject} {deed}.", "en-us") for subject, deed in zip(SUBJECTS, DEEDS, strict=False)]
    texts += [
        ("Guten Morgen, ich habe heute eine wichtige Frage.", "de"),
        ("Buenos días, mi casa es muy grande.", "es"),
    ]
    for text, voice in texts:
        path = say(text, voice)
        features = processor(fastseq.read_audio(path), sampling_rate=16_000, return_tensors="pt").input_features
        # The Spanish is misheard, and the ends of such a guess differ: our timestamps stop where the audio does.
        for timestamps in [False] if voice == "es" else [False, True]:
            ids = theirs.generate(features, return_timestamps=timestamps)
            wanted = processor.batch_decode(ids, skip_special_tokens=True)[0].strip()
            assert ours.transcribe(path, timestamps=timestamps).text == wanted
    ts = torch.tensor([ours.target(text)])
    assert_relative(
        ours.model.predict(features.numpy(), ts.numpy()), theirs(features, decoder_input_ids=ts).logits.numpy()
    )


def test_two_minutes_lose_no_word_at_the_joins(say, compiled):
    said = " ".join(f"{SUBJECTS[i % 7]} {DEEDS[i % 6]}." for i in range(40))
    path = say(said)
    assert soundfile.info(path).duration > 120
    transcript = fastseq.Transcriber.load(from_hub(WHISPER)).transcribe(path)
    wanted, heard = (re.findall(r"\w+", text.lower()) for text in (said, transcript.text))
    changes = [x for x in difflib.SequenceMatcher(None, wanted, heard, False).get_opcodes() if x[0] != "equal"]
    print(len(wanted), "words;", [(wanted[a:b], heard[c:d]) for _, a, b, c, d in changes])
    joins = np.cumsum([len(re.findall(r"\w+", segment.text)) for segment in transcript.segments])
    assert len(joins) >= 5 and not any(kind == "delete" and place in joins for kind, _, _, place, _ in changes)
    assert sum(b - a for _, a, b, _, _ in changes) < 0.05 * len(wanted)


@pytest.mark.parametrize("level", [0, 1e-4, 1e-3, 1e-2])
@pytest.mark.parametrize("seconds", [2, 40])
def test_silence_gives_no_text(level, seconds):
    hiss = np.random.normal(0, level, 16_000 * seconds)
    assert fastseq.Transcriber.load(from_hub(WHISPER)).transcribe(hiss, rate=16_000).text == ""


ENGLISH = "The teacher is reading a book about history. My brother will travel to the city next year."


def test_every_format_gives_whisper_the_same_words(say, tmp_path):
    transcriber = fastseq.Transcriber.load(from_hub(WHISPER))
    samples = fastseq.read_audio(say(ENGLISH), 48_000)
    soundfile.write(inverted := tmp_path / "inverted.wav", np.outer(samples, [1, -1]), 48_000)
    videos = [write(tmp_path / f"a.{suffix}", samples, video_seconds=6) for suffix in ("mp4", "webm")]
    for path in inverted, *videos, *(write(tmp_path / f"a.{suffix}", samples) for suffix in ("wav", "mp3", "m4a")):
        assert transcriber.transcribe(path).text == ENGLISH


def test_all_the_speech_is_transcribed_in_its_own_language(say):
    transcriber = fastseq.Transcriber.load(from_hub(WHISPER))
    english = fastseq.read_audio(say(ENGLISH))
    quiet = fastseq.read_audio(say("The doctor went to the market in the morning.", "en-gb+f3")) / 4
    german = fastseq.read_audio(say("Guten Morgen, ich habe heute eine wichtige Frage.", "de"))
    times = np.arange(8000) / 16_000
    notes = 220 * 2 ** ((np.random.default_rng(0).integers(0, 12, (120, 1, 1)) + np.array([[0], [4], [7]])) / 12)
    music = (0.1 * np.sin(2 * np.pi * notes * times).sum(axis=1) * np.exp(-3 * times)).ravel()  # a minute of chords
    found = transcriber.transcribe(np.r_[english, np.zeros(8000), quiet], rate=16_000)
    assert found.text == f"{ENGLISH} The doctor went to the market in the morning."
    found = transcriber.transcribe(np.r_[english, np.zeros(26 * 16_000), german], rate=16_000)
    assert [x.language for x in found.segments] == ["en", "en", "de"] and found.text.startswith(f"{ENGLISH} Guten")
    found = transcriber.transcribe(np.r_[music, english], rate=16_000)
    assert found[:2] == (ENGLISH, "en") and found.segments[0].start == pytest.approx(60, abs=0.3)
