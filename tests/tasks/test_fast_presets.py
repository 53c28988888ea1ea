"""`--preset fast`, at small sizes."""

import json
from pathlib import Path

import fastseq
from tests.helpers import assert_same_bits
from tests.tasks.translation.conftest import corpus  # noqa: F401

SMALL = "[model]\nd_model = 32\nn_layers = 1\nd_ff = 40\n[training]\nschedule = 'constant'\nwarmup_steps = 0\n"


def final_loss(folder):
    return json.loads(fastseq.read_lines(f"{folder}/log.jsonl")[-1])["final_loss"]


def test_the_translator_has_its_parts_and_resumes_to_the_same_bits(corpus, command, compiled):  # noqa: F811
    Path("fast.toml").write_text(SMALL)
    line = "train translation --src train.en --tgt train.ja --config fast.toml --preset fast --resume"
    for out, steps in ("stopped", 3), ("stopped", 8), ("whole", 8), ("brief", 1):
        assert command(f"{line} --out {out} --max-steps {steps}")[0] == 0
    stopped, whole = (fastseq.Translator.load(out).model for out in ("stopped", "whole"))
    assert_same_bits(stopped.params, whole.params)
    assert final_loss("whole") < final_loss("brief")
    block = whole.decoder.blocks[0]
    assert type(block.attention.rotary) is fastseq.RotaryPositions
    assert type(block.feed_forward) is fastseq.GatedFeedForward


def test_the_character_model_learns_and_goes_out(corpus, command, refusal, compiled):  # noqa: F811
    Path("fast.toml").write_text(SMALL)
    line = "train lm --text train.en --preset fast"
    for out, steps in ("brief", 1), ("longer", 30):
        assert command(f"{line} --config fast.toml --out {out} --max-steps {steps}")[0] == 0
    assert final_loss("longer") < 0.7 * final_loss("brief")
    assert command("export longer --out exported")[0] == 0
    assert fastseq.from_pretrained("exported").architecture()["model_type"] == "qwen3"
    assert "try the preset 'char'" in refusal(f"{line} --arch lstm --out lstm")
