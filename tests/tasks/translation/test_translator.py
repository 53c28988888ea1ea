import json

import numpy as np
import pytest

from fastseq import Translator
from tests.helpers import assert_close

SOURCES = ["the cat sees the dog", "the big fox calls the bird in the park"]
TARGETS = ["neko ga inu o miru", "ookii kitsune ga kouen de tori o yobu"]


@pytest.mark.parametrize("beam_size", [1, 5])
def test_a_folder_of_format_version_1_translates(folder, beam_size, compiled):
    assert Translator.load(folder).translate(SOURCES, beam_size) == TARGETS


def test_each_input_line_gets_one_line_in_order(folder, command, compiled):
    odd = "the\rcat\x0b\x0c\x1c\x85\u2028sees 猫 </s>"
    lines = [SOURCES[1], "", odd, "  ", "the dog " * 400, SOURCES[0]]
    status, output, _ = command(f"translate {folder}", ("\ufeff" + "\r\n".join(lines)).encode())
    assert status == 0 and output.count("\n") == len(output.splitlines()) == 6
    assert [output.split("\n")[i] for i in (0, 1, 3, 5)] == [TARGETS[1], "", "", TARGETS[0]]
    assert command(f"translate {folder}") == (0, "", "")


def test_a_long_line_is_translated_in_parts(folder):
    translator = Translator.load(folder)
    translator.max_length = 5
    assert translator.translate([f"{SOURCES[0]} {SOURCES[0]}"]) == [f"{TARGETS[0]} {TARGETS[0]}"]


def test_attention_has_a_row_for_each_token_written(folder, compiled):
    weights, source, target = Translator.load(folder).attention(SOURCES[0])
    assert [piece.strip() for piece in target] == [*TARGETS[0].split(), "</s>"] and len(source) == 6
    assert_close(weights.sum(axis=2), np.ones((2, 6)))


def test_bad_options_and_input_get_one_line(folder, refusal):
    assert "beam_size must be at least 1" in refusal(f"translate {folder} --beam 0")
    assert "the input is not utf-8 text (line 2, byte 2)" in refusal(f"translate {folder}", "a\n猫".encode("cp932"))
    assert "has no config.json" in refusal(f"translate {folder.parent}")


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("kept", [None, 0, 200])
def test_a_damaged_file_is_named(folder, refusal, name, kept):
    data = (folder / name).read_bytes()
    (folder / name).unlink()
    if kept is not None:
        (folder / name).write_bytes(data[:kept])
    assert name in refusal(f"translate {folder}")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config: config.update(version=2), "needs a newer fastseq"),
        (lambda config: config.pop("model"), "lacks 'model'"),
        (lambda config: config["model"].update(d_model=10**6), "config.json is wrong"),
        (lambda config: config["model"].update(d_ff=8), "has shape"),
        (lambda config: config["model"].update(colour="red"), "colour"),
    ],
)
def test_a_wrong_config_is_refused(folder, refusal, change, message):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))
    assert message in refusal(f"translate {folder}")
