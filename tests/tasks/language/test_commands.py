import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from fastseq import TextGenerator, Tokenizer, train_lm
from fastseq.io.writer import locked
from fastseq.training import loop
from tests.helpers import FIXTURES, assert_same_bits

ARCHS = ["gpt", "llama", "xl", "lstm"]
SENTENCES = "吾輩は猫である。名前はまだ無い。\nどこで生れたかとんと見当がつかぬ。\n"
SMALL = """
[text]
vocab_size = 290
batch_size = 8
time_size = 16
[model]
d_model = 32
{}
[optimizer]
lr = 0.01
[training]
checkpoint_every = 10
patience = false
"""


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text").write_text(SENTENCES * 60, "utf-8")
    extras = {
        "gpt": "n_layers = 1",
        "llama": "n_layers = 1\nn_kv_heads = 2",
        "xl": "n_layers = 1\nmem_len = 9",
        "lstm": "",
    }
    for arch, extra in extras.items():
        Path(f"{arch}.toml").write_text(SMALL.format(extra))
    shutil.copytree(FIXTURES / "language_model_v1", "saved")


def train(arch, steps, out="run"):
    return f"train lm --text text --arch {arch} --config {arch}.toml --max-steps {steps} --out {out}"


def perplexity(command, line):
    status, output, _ = command(f"evaluate {line}")
    assert status == 0
    return float(re.search(r"perplexity ([\d.]+)", output)[1])


@pytest.mark.parametrize("arch", ARCHS)
def test_unsegmented_japanese_is_learned_and_written_back(arch, command, compiled):
    assert command(train(arch, 300))[0] == 0
    assert perplexity(command, "run --text text") < 1.3
    status, output, _ = command("generate run --prompt 吾輩は猫である。 --temperature 0 --max-tokens 70")
    assert status == 0 and (SENTENCES * 9).startswith(output[:-1]) and len(output) > 25


@pytest.mark.parametrize("arch", ARCHS)
def test_a_run_that_dies_and_is_resumed_ends_with_the_same_bits(arch, command, monkeypatch, compiled):
    command(train(arch, 45, "alone"))
    step = loop.Run.step
    for last in 3, 27:  # before the first checkpoint, and within an epoch

        def dying(run, share, last=last):
            if run.progress.step == last:
                raise OSError("killed")
            return step(run, share)

        with monkeypatch.context() as patch:
            patch.setattr(loop.Run, "step", dying)
            status, _, messages = command(f"{train(arch, 45)} --resume")
            assert status == 1 and "killed" in messages
    assert command("train lm --text text --out run --resume")[0] == 0
    assert_same_bits(TextGenerator.load("run").model.params, TextGenerator.load("alone").model.params)


def test_a_folder_of_format_version_1_writes_and_resumes(command, compiled):
    assert TextGenerator.load("saved").generate("吾輩は", 8, temperature=0) == "猫である。名前は"
    Path("saved/generation_config.json").write_text("{}")
    assert "generation_config.json would be lost" in command("train lm --text text --out saved --resume")[2]
    Path("saved/generation_config.json").unlink()
    assert command("train lm --text text --out saved --resume --max-steps 210")[0] == 0
    assert perplexity(command, "saved --text text") < perplexity(command, "saved --text text --mem-len 0")


def test_a_run_can_start_from_a_folder(command):
    Path("other").write_text("名前は猫である。\n" * 200, "utf-8")
    Path("fast.toml").write_text("optimizer.lr = 0.01\nmodel.dropout = 0.0")
    assert command("train lm --text other --init saved --config fast.toml --max-steps 30 --out run")[0] == 0
    assert perplexity(command, "run --text other") < 1.2 < perplexity(command, "saved --text other")
    shutil.rmtree("saved")
    assert (
        command("train lm --text other --init saved/ --preset finetune --config fast.toml --out run --resume")[0] == 0
    )


def test_a_run_can_start_from_a_gpt2_checkpoint(command):
    shutil.copytree(FIXTURES / "pretrained" / "gpt2", "gpt2")
    Path("gpt2/vocab.json").write_text(
        json.dumps({token: i for i, token in enumerate([*"abcĊ", "ab", "<|endoftext|>"])})
    )
    Path("gpt2/merges.txt").write_text("#version: 0.2\na b\n")
    Path("text").write_text("abc\n" * 100)
    assert Tokenizer.from_pretrained("gpt2").encode("abc\n") == [4, 2, 3]
    assert command("train lm --text text --init gpt2 --max-steps 20 --out run")[0] == 0
    assert perplexity(command, "run --text text") < perplexity(command, "gpt2 --text text")
    before, after = (TextGenerator.load(name).model.params[0] for name in ("gpt2", "run"))
    assert 0 < np.abs(before - after).max() < 0.01
    assert set("".join(TextGenerator.load("run").generate_batch(["", "ab"], 50, temperature=99))) == set("abc\n")


def test_a_score_says_what_it_depends_on(command):
    Path("char.toml").write_text('text.tokenizer = "char"\nmodel.d_model = 8')
    Path("other").write_text("猫xy" * 33, "utf-8")
    command("train lm --text text --config char.toml --max-steps 1 --out run")
    assert "in windows of 9, 66.0% of them unknown" in command("evaluate run --text other --time-size 9")[1]
    assert "unknown to the vocabulary" in command("train lm --text other --init run --max-steps 1 --out next")[2]


def test_a_second_text_is_not_dropped_in_silence(command, capfd):
    with pytest.raises(SystemExit):
        command("train lm --text text --text text --out run")
    assert "--text takes one file" in capfd.readouterr().err


def test_a_folder_in_use_is_left_alone():
    with (
        locked(Path("saved")),
        ThreadPoolExecutor() as pool,
        pytest.raises(FileExistsError, match="another run is using"),
    ):
        pool.submit(train_lm, "text", "saved", resume=True).result()


def test_shift_jis_is_named_and_then_read(command, refusal):
    Path("text").write_bytes((SENTENCES * 60).replace("\n", "\r\n").encode("cp932"))
    assert "cp932 for Shift_JIS" in refusal(train("gpt", 5)) and "--encoding" in refusal("evaluate saved --text text")
    assert command("train lm --text text --encoding cp932 --out saved --resume")[0] == 0  # so it is the same text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train lm --out run", "either --data or --text"),
        ("train lm --text absent --out run", "absent: No such file"),
        ("train lm --text blank --out run", "blank is empty"),
        ("train lm --text short --out run", "too short"),
        ("train lm --text saved --out run", "not a plain file"),
        ("train lm --text text --out saved", "already holds a run"),
        ("train lm --text short --out saved --resume", "other data"),
        ("train lm --text text --out saved --resume --arch gpt", "arch = 'xl'"),
        ("train lm --text text --out saved --resume --init saved", "did not start from"),
        ("train lm --text text --out run --init saved --arch gpt", "arch = 'xl'"),
        ("train lm --text text --out run --arch lstm --config xl.toml", "no setting 'n_layers'"),
        ("train lm --text text --out run --preset finetune", "needs a model to start from"),
        ("evaluate saved --text cut", "cut is not utf-8 text (line 1, byte 30,000)"),
        ("generate ./absent", "not a model folder"),
        ("generate saved --top-p 2", "top_p"),
        (f"chat {FIXTURES / 'translator_v1'}", "is an encoder-decoder"),
        ("translate saved", "is a language model"),
        ("evaluate saved", "--text for plain text"),
        ("evaluate saved --text nothing", "nothing is empty"),
        ("evaluate saved --text text --beam 2", "--beam is not for evaluating a language model"),
    ],
)
def test_bad_input_gets_one_line(line, message, refusal):
    for name, text in ("blank", "\n \n"), ("short", "a b"), ("nothing", ""):
        Path(name).write_text(text, "utf-8")
    Path("cut").write_bytes(("猫" * 10001).encode()[:-1])
    assert message in refusal(line) and not list(Path().glob("run/*"))


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_damaged_folder_is_named(name, refusal):
    path = Path("saved", name)
    path.write_bytes(path.read_bytes()[:100])
    assert name in refusal("generate saved")
