"""Fine-tuning a Whisper from a table of recordings, and its word error rate."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

import fastseq
from fastseq import Transcriber
from fastseq.cli import main
from fastseq.tasks.finetuning.speech import SpeechJob
from tests.tasks.test_speech import RATE, folder, spoken, vocabulary  # noqa: F401

SWAPPED = {"low": "high", "mid": "mid", "high": "low"}  # an unfamiliar way of speaking


def write_table(path, count, header="audio,text", row="{name},{text}"):
    (path.parent / "clips").mkdir(parents=True, exist_ok=True)
    lines = [header]
    for i in range(count):
        words = np.random.choice(list(SWAPPED), 1 + i % 2)
        name = f"clips/{path.stem}{i}.wav"
        soundfile.write(path.parent / name, np.pad(spoken(words), (np.random.randint(1000), 0))[: RATE // 2], RATE)
        lines.append(row.format(name=name, text=" ".join(map(SWAPPED.get, words))))
    path.write_text("\n".join(lines))
    return path


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda line: (main(line.split()), *capsys.readouterr())


@pytest.mark.parametrize("method", ["lora --lr 0.01", "full --lr 0.003"])
def test_fine_tuning_lowers_the_word_error_rate(method, folder, command, compiled):  # noqa: F811
    write_table(Path("data/train.csv"), 60)
    write_table(Path("data/test.csv"), 20, "File_Name,Sentence")
    status, _, err = command(f"finetune {folder} --train data/train.csv --out tuned --language en --method {method}")
    assert status == 0 and "the task is transcription" in err and "WER" in err
    before = Transcriber.load(folder).evaluate("data/test.csv")
    after = Transcriber.load("tuned").evaluate("data/test.csv")
    assert (after.words, after.rows) == (30, 20) and after.rate < before.rate / 4
    assert command("evaluate tuned --test data/test.csv")[:2] == (0, f"{after}\n")
    assert Transcriber.load("tuned").transcribe(spoken(["mid"], hum=True), rate=RATE).language == "en"
    assert command("export tuned --out whole")[0] == 0
    assert json.loads(Path("whole/generation_config.json").read_text())["language"] == "en"


def test_a_run_resumes_after_its_project_has_moved(folder, command, monkeypatch):  # noqa: F811
    write_table(Path("a/train.csv"), 12)
    shutil.copytree(folder, "a/base")
    line = "finetune base --train train.csv --out run --language en --resume --max-steps"
    monkeypatch.chdir("a")
    assert command(f"{line} 2")[0] == 0
    monkeypatch.chdir(shutil.copytree(".", "../b"))
    shutil.rmtree("../a")
    status, _, err = command(f"{line} 4")
    assert status == 0 and "keeps its own settings" in err and "after step 4" in err
    soundfile.write(next(Path().glob("**/*.wav")), spoken(["low", "low"]), RATE)
    assert "on other data" in command(f"{line} 6")[2]


def german_and_english(german, english):
    rows = []
    for i in range(german + english):
        soundfile.write(f"{i}.wav", np.pad(spoken(["low"], hum=i < german), (i, 0)), RATE)
        rows.append({"audio": Path(f"{i}.wav"), "text": "tief" if i < german else "low"})
    return rows


def test_the_language_is_detected_or_read_and_is_never_mixed_up(folder, command):  # noqa: F811
    options = {"settings": {"training": {"max_steps": 1}}, "progress": False}
    fastseq.finetune(folder, german_and_english(8, 0), "german", **options)
    assert Transcriber.load("german").transcribe(spoken(["low"]), rate=RATE).language == "de"
    with pytest.raises(ValueError, match=r"language of the recordings is unclear \(de, en\)"):
        fastseq.finetune(folder, rows := german_and_english(4, 4), "mixed", **options)
    rows = [row | {"language": "DE" if row["text"] == "tief" else "en"} for row in rows]
    fastseq.finetune("german", rows, "mixed", **options)
    mixed = Transcriber.load("mixed")
    assert [mixed.transcribe(row["audio"]).language for row in rows[3:5]] == ["de", "en"]


def test_short_recordings_share_an_input_between_their_timestamps(command, monkeypatch):
    tokenizer = vocabulary()
    sizes = {"d_model": 8, "n_heads": 1, "n_layers": 1, "d_ff": 8, "n_mels": 12, "n_positions": 150, "max_len": 30}
    Transcriber(fastseq.Whisper(len(tokenizer) + 151, start_id=8, **sizes), tokenizer).save("timed")
    rows = []
    for i in range(24):
        word = list(SWAPPED)[i % 3]
        soundfile.write(f"{i}.wav", np.pad(spoken([word]), (3200 + i, 4000)), RATE)
        rows.append({"audio": f"{i}.wav", "text": word, "language": "en" if i % 4 else "de"})
    batches = []
    make = SpeechJob.batch
    monkeypatch.setattr(SpeechJob, "batch", lambda *arguments: batches.append(make(*arguments)) or batches[-1])
    settings = {"training": {"max_epochs": 2}, "data": {"batch_size": 8}}
    fastseq.finetune("timed", rows, "out", settings=settings, progress=False)
    inputs = [pair for batch in batches for pair in zip(*batch.inputs, strict=True)]
    timed = [
        (features, ids[3:][ids[3:] >= 0][:-1].reshape(-1, 3)) for features, ids in inputs if ids[3] >= len(tokenizer)
    ]
    assert 0 < len(timed) < len(inputs) and max(len(phrases) for _, phrases in timed) == 3
    for features, phrases in timed:
        bands = {}
        for start, word, end in phrases - [len(tokenizer), 0, len(tokenizer)]:
            span = features[:, 2 * start : 2 * end]
            assert end - start <= 10 and span.max() > features.max() - 0.3
            bands[word] = span.max(axis=1).argmax()
        assert [bands[word] for word in sorted(bands)] == sorted(set(bands.values()))  # low, mid and high


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("sound,text", "{name},{text}", "the name of an audio file in a column such as 'audio'"),
        ("audio,words", "{name},{text}", "a transcript in a column such as 'text'"),
        ("audio,text,offset", "{name},{text},1.5", "picks a part of a file"),
        ("audio,text,language", "{name},{text},Klingon", "one of the codes de, en"),
    ],
)
def test_a_table_that_would_be_misread_is_refused(header, row, message, folder, command):  # noqa: F811
    write_table(Path("a.csv"), 3, header, row)
    for line in f"finetune {folder} --train a.csv --out out", f"evaluate {folder} --test a.csv":
        status, _, err = command(line)
        assert status == 1 and "a.csv, line 2" in err and message in err


def test_a_table_without_any_text_teaches_no_silence(folder, command):  # noqa: F811
    write_table(Path("a.csv"), 3, row="{name},")
    assert "so are all the others" in command(f"finetune {folder} --train a.csv --out out")[2]


def test_long_and_unreadable_recordings_are_reported(folder, command):  # noqa: F811
    write_table(Path("a.csv"), 8, "audio,words,speaker", "{name},{text},me")
    soundfile.write("clips/a0.wav", spoken(["low"] * 3), RATE)
    Path("clips/a1.wav").unlink()
    status, _, err = command(
        f"finetune {folder} --train a.csv --out out --text-column words --max-steps 1 --language en"
    )
    assert status == 1 and "a1.wav: No such file" in err and "wrote out" in err
    assert "1 example left out for lasting over 0.5 seconds" in err and "will not be used: 'speaker'" in err
    status, out, err = command("evaluate out --test a.csv")
    assert status == 1 and "in 7 examples" in out and "a1.wav: No such file" in err
