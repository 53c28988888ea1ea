"""`embed`, `quantize`, and `--weights` on the commands."""

import json
from pathlib import Path

import numpy as np
import pytest

import fastseq
from fastseq import Embedder
from tests.helpers import FIXTURES, MINILM, assert_close, from_hub
from tests.tasks.finetuning.conftest import workplace  # noqa: F401
from tests.tasks.translation.test_translator import SOURCES, TARGETS

LINES = ["the cat sat on the mat", "", "It is", "world " * 9]
POOLINGS = {
    "mean_tokens": lambda hs: hs.mean(axis=0),
    "cls_token": lambda hs: hs[0],
    "max_tokens": lambda hs: hs.max(axis=0),
    "lasttoken": lambda hs: hs[-1],
}


def describe(mode, *later_modules):
    Path("encoder/1_Pooling").mkdir(exist_ok=True)
    Path("encoder/1_Pooling/config.json").write_text(
        json.dumps({f"pooling_mode_{mode}": True, "pooling_mode_x": False})
    )
    modules = [
        {"type": f"models.{kind}", "path": "1_Pooling" * (kind == "Pooling")}
        for kind in ("Transformer", "Pooling", *later_modules)
    ]
    Path("encoder/modules.json").write_text(json.dumps(modules))
    Path("encoder/sentence_bert_config.json").write_text('{"max_seq_length": 20}')


@pytest.mark.parametrize("mode", POOLINGS)
@pytest.mark.parametrize("normalize", [False, True])
def test_each_line_gets_its_own_vector_by_the_checkpoints_recipe(mode, normalize, command, compiled):
    describe(mode, *["Normalize"] * normalize)
    assert command("embed encoder --out vectors.npy", ("\ufeff" + "\r\n".join(LINES)).encode())[0] == 0
    model, tokenizer = fastseq.from_pretrained("encoder"), fastseq.Tokenizer.from_pretrained("encoder")
    expected = [POOLINGS[mode](model.encode(*tokenizer.encode_padded([x], max_length=20))[0]) for x in LINES]
    assert_close(np.load("vectors.npy"), [x / np.linalg.norm(x) if normalize else x for x in expected])


def test_what_would_give_other_vectors_is_refused(command, refusal):
    assert command("embed encoder --out none.npy")[0] == 0 and np.load("none.npy").shape == (0, 32)
    assert "ends in .npy" in refusal("embed encoder --out tickets.csv")
    assert "needs a text encoder" in refusal("embed decoder --out x.npy")
    describe("weightedmean_tokens")
    assert "weightedmean" in refusal("embed encoder --out x.npy")
    describe("cls_token", "Dense")
    assert "Dense" in refusal("embed encoder --out x.npy")


def test_minilm_has_its_own_recipe():
    embedder = Embedder.load(from_hub(MINILM, "modules.json"))
    assert (embedder.pooling, embedder.normalize, embedder.max_length) == ("mean", True, 256)


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_a_quantised_folder_runs_as_the_option_does(kind, command, refusal, compiled):
    assert command(f"quantize decoder --weights {kind} --out small")[0] == 0
    assert Path("small/model.safetensors").stat().st_size < 0.6 * Path("decoder/model.safetensors").stat().st_size
    for line in "generate {} --seed 1 --max-tokens 9", "chat {} --max-tokens 9", "evaluate {} --test chats.jsonl":
        assert command(line.format("small"), b"cat") == command(line.format(f"decoder --weights {kind}"), b"cat")
    assert command("evaluate small --test chats.jsonl") != command("evaluate decoder --test chats.jsonl")


def test_so_does_a_translators(command, compiled):
    assert command(f"quantize {FIXTURES / 'translator_v1'} --weights int8 --out small")[0] == 0
    for model in "small", f"{FIXTURES / 'translator_v1'} --weights int8":
        assert command(f"translate {model}", "\n".join(SOURCES).encode())[1].splitlines() == list(TARGETS)


def test_lora_over_int8_is_exported_into_the_float_weights(command, refusal, compiled):
    assert command("finetune decoder --train chats.jsonl --weights int8 --lr 0.01 --out tuned")[0] == 0
    assert command("export tuned --out merged")[0] == 0
    assert np.array_equal(fastseq.from_pretrained("merged").table.W, fastseq.from_pretrained("decoder").table.W)
    for model in "merged", "tuned --weights int8":
        assert command(f"chat {model}", b"cat")[1] == "mat\n"
    assert (
        command("finetune encoder --train tickets.csv --weights int8 --method lora --max-steps 2 --out router")[0] == 0
    )
    assert command("classify router --weights int8", b"cat")[0] == 0
    assert "need the method 'lora'" in refusal("finetune encoder --train tickets.csv --weights int8 --out other")


@pytest.mark.parametrize(
    "line",
    [
        "evaluate small --text chats.jsonl --weights float32",
        "generate small --weights int4",
        "export small --out other",
        "finetune small --train chats.jsonl --out other",
        "train lm --text chats.jsonl --init small --out other",
    ],
)
def test_a_quantised_folder_never_stands_in_for_its_original(line, command, refusal):
    assert command("quantize decoder --weights int8 --out small")[0] == 0
    assert "small holds int8 weights" in refusal(line)
