import shutil
from pathlib import Path

import pytest

import fastseq
from tests.helpers import FIXTURES
from tests.tasks.finetuning.conftest import ANSWERS, write_rows
from tests.tokenizer.tokenizer_cases import FOLDER

FILES = "--src in.txt --tgt out.txt"


@pytest.fixture(autouse=True)
def t5(workplace):
    tokenizer = fastseq.Tokenizer.from_pretrained(FOLDER / "smollm")
    tokenizer.save_pretrained("t5")
    sizes = {"d_model": 32, "n_heads": 2, "head_width": 8, "n_layers": 1, "d_ff": 64}
    fastseq.T5(len(tokenizer) + 3, dropout=0, **sizes).save_pretrained("t5")
    Path("in.txt").write_text("\n".join([*ANSWERS, ""] * 10) + "\n")
    Path("out.txt").write_text("\n".join([*ANSWERS.values(), ""] * 10) + "\n")


@pytest.mark.parametrize("options", [FILES, "--train pairs.jsonl --method full --recompute", f"{FILES} --weights int8"])
def test_a_t5_learns_answers_and_keeps_its_prefix(options, command, compiled):
    status, _, messages = command(f"finetune t5 {options} --prefix the --lr 0.02 --max-steps 60 --out tuned")
    assert status == 0 and "[[" in messages
    assert command("export tuned --out whole")[0] == 0
    for folder in "tuned", "whole":
        assert fastseq.Translator.load(folder).prefix == "the"
        assert command(f"translate {folder}", b"cat\n\nworld\n")[:2] == (0, "mat\n\nHello\n")
    assert command("generate tuned --prompt world")[:2] == (0, "Hello\n")
    assert "100.0" in command(f"evaluate tuned {FILES} --weights int8")[1]
    before, after = (float(command(f"evaluate {x} --test pairs.jsonl")[1].split()[1][:-1]) for x in ("t5", "tuned"))
    assert after < before / 2


def test_a_stored_prefix_of_version_1_opens():
    shutil.copy(FIXTURES / "fastseq_prefix_v1.json", "t5/fastseq_prefix.json")
    assert fastseq.Translator.load("t5").prefix == "summarize:"
    assert fastseq.Translator.load("t5", prefix="").prefix == ""


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("finetune t5 --train chats.jsonl --out run", "chats.jsonl, line 1: it has no 'prompt'"),
        ("finetune t5 --train blank.jsonl --out run", "line 1: its 'prompt' is empty"),
        ("finetune t5 --src in.txt --out run", "both --src and --tgt"),
        ("finetune t5 --out run", "give --train"),
        (f"finetune decoder {FILES} --out run", "parallel files are for a T5"),
        ("finetune t5 --src in.txt --tgt holes.txt --out run", "line 1 is blank in holes.txt but not in in.txt"),
        ("finetune t5 --src empty.txt --tgt empty.txt --out run", "empty.txt and empty.txt hold no text"),
        (f"train translation --init t5 {FILES} --out run", "use `fastseq finetune`"),
        ("generate t5", "give one with --prompt"),
        ("generate decoder --prefix the", "--prefix is for a T5"),
        ("chat t5", "is an encoder-decoder"),
        ("translate decoder", "this needs an encoder-decoder"),
    ],
)
def test_a_mistake_is_named(line, cause, refusal):
    write_rows("blank.jsonl", [{"prompt": " ", "completion": "a"}])
    Path("holes.txt").write_text("\n" + Path("out.txt").read_text().partition("\n")[2])
    Path("empty.txt").touch()
    assert cause in refusal(line)


def test_a_missing_prefix_is_pointed_out(command):
    assert "no --prefix" in command("translate t5")[2]
    assert command("translate t5 --prefix the")[2] == ""


@pytest.mark.parametrize("beam_size", [1, 3])
def test_a_translation_holds_no_token_that_prints_as_nothing(beam_size, compiled):
    translator = fastseq.Translator.load("t5")
    tokenizer = translator.tokenizer
    (cat,), (mat,) = tokenizer.encode_batch(["c", "m"])
    spare = len(tokenizer) + 1
    source = [cat, tokenizer.end_id]
    targets = [[0, spare, tokenizer.end_id]] * 2 + [[0, mat, tokenizer.end_id]]
    fastseq.fit(translator.model, fastseq.AdamW(0.01), [([source] * 3, targets)], fastseq.TrainingPlan(max_steps=60))
    assert fastseq.greedy_search(translator.model, [source], 0, tokenizer.end_id, 1) == [[spare]]
    assert translator.translate(["c"], beam_size) == ["m"]


@pytest.mark.parametrize("method", ["full", "lora"])
def test_an_xlnet_learns_labels(method, command, compiled):
    tokenizer = fastseq.Tokenizer.from_pretrained("encoder")
    tokenizer.save_pretrained("xlnet")
    fastseq.XLNet(len(tokenizer), d_model=32, n_heads=2, n_layers=1, d_ff=64, init_std=0.2).save_pretrained("xlnet")
    assert command(f"finetune xlnet --train tickets.csv --method {method} --lr 0.01 --out router")[0] == 0
    assert command("classify router", b"the cat\non world\n")[1].split()[::2] == ["cat", "world"]
