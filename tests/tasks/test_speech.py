"""From recordings to text, with a tiny Whisper that learns a language of tones."""

import numpy as np
import pytest
import soundfile
import tokenizers

import fastseq
from fastseq import Transcriber
from fastseq.data import audio
from fastseq.tasks.speech import decoding, passes
from fastseq.tasks.speech.chunks import split_into_chunks
from tests.tasks.test_images import run

PITCHES = {"low": 300, "mid": 1200, "high": 4000}
GERMAN = {"low": "tief", "mid": "mittel", "high": "hoch"}
MARKS = "endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "nospeech", "notimestamps"
RATE = 16_000


def spoken(words, rate=RATE, hum=False):
    """A word is 0.14 s of its tone and a pause as long. German has a hum under it."""
    times = np.arange(round(0.14 * rate)) / rate
    tones = [np.sin(2 * np.pi * PITCHES[word] * times) + hum * np.sin(2 * np.pi * 2400 * times) for word in words]
    return np.concatenate([part for tone in tones for part in (0.3 * tone * np.hanning(len(tone)), 0 * tone)])


def vocabulary():
    words = ["?", *PITCHES, *GERMAN.values()]
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "?"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    inner.add_special_tokens([f"<|{mark}|>" for mark in MARKS])
    return fastseq.Tokenizer(inner, {"eos_token": "<|endoftext|>"})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    np.random.seed(0)
    tokenizer = vocabulary()
    sizes = {"d_model": 32, "n_heads": 2, "n_layers": 1, "d_ff": 64, "n_mels": 12, "n_positions": 25, "max_len": 9}
    model = fastseq.Whisper(len(tokenizer), start_id=8, init_std=0.1, **sizes)
    transcriber = Transcriber(model, tokenizer)
    features = np.empty((400, 12, 50), np.float32)
    ts = np.full((400, 7), -1)
    for i in range(400):
        words = np.random.choice(list(PITCHES), 1 + i % 2)
        german = i % 3 == 0
        samples = np.pad(spoken(words, hum=german), (np.random.randint(1200), 0))[: RATE // 2]
        features[i] = fastseq.log_mel(samples + np.random.choice([0, 3e-5]) * np.random.randn(len(samples)), 12, 50)
        ids = transcriber.target(" ".join(map(GERMAN.get, words) if german else words), "de" if german else "en")
        ts[i, : len(ids)] = ids
    batches = [(features[i : i + 20], ts[i : i + 20]) for i in range(0, 400, 20)]
    plan = fastseq.TrainingPlan(max_epochs=25, schedule="linear", warmup_steps=20)
    fastseq.fit(model, fastseq.AdamW(0.005), batches, plan, progress=False)
    transcriber.save_pretrained(path := tmp_path_factory.mktemp("whisper"))
    return path


def test_pieces_are_the_whole_and_are_cut_in_the_pauses():
    samples = np.random.normal(0, 0.1, 100 * RATE).astype(np.float32)
    pauses = [22, 49, 66, 91]
    for second in pauses:
        samples[second * RATE :][: RATE // 2] /= 100
    samples[28 * RATE :][: RATE // 20] = 0  # as within a word
    pieces = list(split_into_chunks(np.array_split(samples, 17), 30 * RATE))
    assert np.array_equal(np.concatenate([piece.samples for piece in pieces]), samples)
    assert [round(piece.start / RATE - 0.25) for piece in pieces] == [0, *pauses]


def test_a_long_stereo_file_loses_no_word(folder, tmp_path, compiled):
    words = np.random.choice(list(PITCHES), 40)
    samples = spoken(words, 44_100)
    soundfile.write(tmp_path / "a.flac", np.stack([2 * samples, 0 * samples], axis=1), 44_100)
    found = Transcriber.load(folder).transcribe(tmp_path / "a.flac")
    assert (found.text, found.language) == (" ".join(words), "en")
    assert len(found.segments) >= 20 and found.segments[-1].end == pytest.approx(11.2, abs=0.2)


def test_a_damaged_file_gives_its_text_so_far_and_then_an_error(folder, tmp_path, monkeypatch, compiled):
    monkeypatch.setattr(audio, "BLOCK_VALUES", 4096)
    soundfile.write(path := tmp_path / "a.flac", spoken(["low"] * 8), RATE)
    path.write_bytes(path.read_bytes()[:-2000])
    segments = Transcriber.load(folder).stream(path)
    assert next(segments).text.startswith("low")
    with pytest.raises(ValueError, match=r"is cut short|is damaged after"):
        list(segments)


def test_the_language_is_detected_or_given(folder, compiled):
    transcriber = Transcriber.load(folder)
    german = spoken(["high"], hum=True)
    assert transcriber.transcribe(german, rate=RATE)[:2] == ("hoch", "de")
    assert transcriber.transcribe(german, "en", rate=RATE).language == "en"
    with pytest.raises(ValueError, match="de, en, not 'German'"):
        transcriber.stream(german, "German", rate=RATE)
    with pytest.raises(ValueError, match="rate"):
        transcriber.transcribe(german)


@pytest.mark.parametrize(
    "samples", [np.zeros(0), np.zeros(3 * RATE), np.full(RATE, 0.2), np.random.default_rng(0).normal(0, 0.01, RATE)]
)
def test_silence_gives_no_text(samples, folder):
    assert Transcriber.load(folder).transcribe(samples, rate=RATE) == ("", None, [])


def test_what_the_model_takes_for_no_speech_gives_none_either(folder, monkeypatch, compiled):
    monkeypatch.setattr(passes, "NO_SPEECH_THRESHOLD", 0)
    transcriber = Transcriber.load(folder)
    assert transcriber.transcribe(spoken(["low"]), rate=RATE).text == "low"  # since it is sure of the words
    monkeypatch.setattr(passes, "LOG_PROB_THRESHOLD", 0)
    assert transcriber.transcribe(spoken(["low"]), rate=RATE).text == ""


def test_a_piece_whose_text_does_not_end_is_heard_in_halves(folder, monkeypatch, compiled):
    monkeypatch.setattr(decoding, "BASE_TOKEN_LIMIT", 2)
    monkeypatch.setattr(decoding, "TOKENS_PER_SECOND", 0)
    with pytest.warns(fastseq.TextWarning, match="stopped at the length limit"):  # for it is too short to be halved
        Transcriber.load(folder).transcribe(spoken(["mid", "low"])[:7000], rate=RATE)
    monkeypatch.setattr(passes, "SHORTEST_HALVED", 100)
    found = Transcriber.load(folder).transcribe(spoken(["mid", "low"])[:7000], rate=RATE)
    assert [segment.text for segment in found.segments] == ["mid", "low"]


def test_the_command_names_a_bad_file_goes_on_and_fails(folder, tmp_path, capsys, compiled):
    good = tmp_path / "good.wav"
    soundfile.write(good, spoken(["mid"], 48_000), 48_000)
    assert run(capsys, "transcribe", folder, good)[:2] == (0, [["mid"]])
    (tmp_path / "bad.wav").write_text("no sound")
    status, rows, err = run(capsys, "transcribe", folder, tmp_path, "--times", "--weights", "int8")
    assert (status, rows) == (1, [[str(good), "0.00", "0.10", "mid"]])
    assert "bad.wav cannot be read" in err and "the language is en" in err
    assert run(capsys, "export", folder, "--out", tmp_path / "out")[0] == 0
    assert Transcriber.load(tmp_path / "out").transcribe(good).text == "mid"
