"""A saved run under a fastseq whose settings and presets have moved on."""

import json
from pathlib import Path

import pytest

from fastseq.tasks.language import presets
from fastseq.tasks.language.architectures import ARCHITECTURES
from fastseq.tasks.translation import settings as translation
from fastseq.training import settings
from fastseq.training.settings import saved_settings
from tests.helpers import FIXTURES
from tests.tasks.translation.conftest import corpus  # noqa: F401

CONFIG = Path("run/config.json")
LM = "train lm --text train.en --config lm.toml --preset char --out run"
FIRST_MODEL_KEYS = {
    "gpt": "d_model n_heads n_layers d_ff dropout attention_dropout activation max_len embedding_dropout eps",
    "xl": "d_model n_heads n_layers d_ff dropout attention_dropout activation mem_len",
    "lstm": "d_model dropout",
}


def first_config(name):
    return json.loads((FIXTURES / name / "config.json").read_text())


def test_every_setting_since_the_first_release_has_its_old_behaviour_on_record():
    found = saved_settings(CONFIG, first_config("translator_v1"), translation.LAPTOP, translation.ADDED)
    assert found.keys() == translation.LAPTOP.keys()
    for arch, keys in FIRST_MODEL_KEYS.items():
        config = first_config("language_model_v1") | {"model": dict.fromkeys(keys.split())}
        like = presets.LAPTOP | {"model": dict.fromkeys(ARCHITECTURES[arch].keys)}
        assert tuple(saved_settings(CONFIG, config, like, presets.ADDED)["model"]) == ARCHITECTURES[arch].keys


def test_a_later_setting_takes_its_old_value_and_not_the_presets(monkeypatch):
    monkeypatch.setitem(settings.PLAN, "jitter", 0)
    like = translation.LAPTOP | {"lora": {"rank": 8}}
    like |= {"text": like["text"] | {"lowercase": True}, "training": like["training"] | {"jitter": 5}}
    config = first_config("translator_v1")
    added = translation.ADDED | {"text": {"lowercase": False}, "lora": {"rank": None}}
    found = saved_settings(CONFIG, config, like, added)
    assert (found["text"]["lowercase"], found["lora"]["rank"], found["training"]["jitter"]) == (False, None, 0)
    config["text"]["lowercase"] = True
    assert saved_settings(CONFIG, config, like, added)["text"]["lowercase"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda config: config["training"].pop("seed"), "damaged: 'training' lacks 'seed'"),
        (lambda config: config["model"].update(rope=True), "needs a newer fastseq: 'model' has 'rope'"),
        (lambda config: config.update(training=3), "damaged: 'training' does not hold"),
    ],
)
def test_other_differences_are_refused(damage, message):
    damage(config := first_config("translator_v1"))
    with pytest.raises(ValueError, match=message):
        saved_settings(CONFIG, config, translation.LAPTOP, translation.ADDED)


@pytest.mark.parametrize("knows_its_preset", [True, False])
@pytest.mark.parametrize("task", [translation, presets])
def test_a_run_keeps_its_settings_whatever_its_preset_has_become(task, knows_its_preset, corpus, command, monkeypatch):  # noqa: F811
    Path("lm.toml").write_text("model.d_model = 8\nmodel.n_layers = 1")
    line = corpus if task is translation else LM
    assert command(f"{line} --max-steps 2")[0] == 0
    before = json.loads(CONFIG.read_text())
    if not knows_its_preset:
        del before["preset"]
    del before["optimizer"]["eps"]  # as if it had come later
    CONFIG.write_text(json.dumps(before))
    monkeypatch.setitem(task.ADDED, "optimizer", {"eps": 1e-6})
    monkeypatch.setitem(task.LAPTOP["optimizer"], "beta1", 0.5)
    status, _, messages = command(f"{line} --max-steps 4 --resume")
    assert status == 0 and "keeps its own settings, such as beta1 = 0.9" in messages and "after step 4" in messages
    assert json.loads(CONFIG.read_text())["optimizer"] == before["optimizer"] | {"eps": 1e-6}


def test_another_preset_is_refused(corpus, command, refusal):  # noqa: F811
    command(f"{corpus} --max-steps 2")
    assert "cannot be resumed with" in refusal(f"{corpus.replace('tiny', 'base')} --resume")


def test_a_folder_cannot_take_a_function_for_a_schedule():
    with pytest.raises(TypeError, match="cannot store a function"):
        settings.resolve(translation.LAPTOP, {"training": {"schedule": lambda step: 1}})
