"""A saved run under a fastseq whose settings and presets have moved on."""

import json
from pathlib import Path

import pytest

import fastseq
from fastseq.tasks.language import presets as language
from fastseq.tasks.translation import presets as translation
from tests.tasks.translation.conftest import corpus  # noqa: F401

RECORD = Path("run/fastseq_run.json")
LM = "train lm --text train.en --config lm.toml --preset char --out run"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda record: record["settings"]["training"].pop("seed"), "seed"),
        (lambda record: record["settings"]["model"].update(rope=True), "'rope'"),
        (lambda record: record["settings"].update(training=3), "record is damaged"),
        (lambda record: record.update(shuffle="later"), "needs a newer fastseq"),
        (lambda record: record.update(version=2), "needs a newer fastseq"),
    ],
)
def test_a_record_that_is_not_understood_is_refused(damage, message, corpus, command):  # noqa: F811
    command(f"{corpus} --max-steps 2")
    damage(record := json.loads(RECORD.read_text()))
    RECORD.write_text(json.dumps(record))
    status, _, messages = command(f"{corpus.replace('--config small.toml', '')} --max-steps 4 --resume")
    assert status == 1 and message in messages.splitlines()[-1]


@pytest.mark.parametrize("task", [translation, language])
def test_a_run_keeps_its_settings_whatever_its_preset_has_become(task, corpus, command, monkeypatch):  # noqa: F811
    Path("lm.toml").write_text("model.d_model = 8\nmodel.n_layers = 1")
    line = corpus if task is translation else LM
    assert command(f"{line} --max-steps 2")[0] == 0
    before = json.loads(RECORD.read_text())["settings"]
    monkeypatch.setitem(task.LAPTOP["optimizer"], "beta1", 0.5)
    status, _, messages = command(f"{line} --max-steps 4 --resume")
    assert status == 0 and "keeps its own settings" in messages and "after step 4" in messages
    assert json.loads(RECORD.read_text())["settings"]["optimizer"] == before["optimizer"]


def test_translation_defaults_to_the_fast_preset_and_an_older_run_keeps_its_own(corpus, command):  # noqa: F811
    line = corpus.replace("--preset tiny", "")
    for out, preset, kind in ("run", "", "muon"), ("older", "--preset laptop", "adamw"):
        assert command(f"{line} --out {out} {preset} --max-steps 1")[0] == 0
        assert command(f"{line} --out {out} --resume --max-steps 2")[0] == 0
        assert json.loads(Path(out, RECORD.name).read_text())["settings"]["optimizer"]["kind"] == kind


def test_another_preset_is_refused(corpus, command, refusal):  # noqa: F811
    command(f"{corpus} --max-steps 2")
    assert "cannot be resumed with" in refusal(f"{corpus.replace('tiny', 'base')} --resume")


def test_a_folder_cannot_take_a_function_for_a_schedule():
    with pytest.raises(TypeError, match="cannot store a function"):
        fastseq.train_lm("text", "run", settings={"training": {"schedule": lambda step: 1}})
