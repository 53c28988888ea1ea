import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import fastseq


def weights(folder="run"):
    return [param.tobytes() for param in fastseq.Translator.load(folder).model.params]


def test_raw_files_become_a_translator(corpus, command, compiled):
    assert command(f"{corpus} --max-steps 900")[0] == 0
    files = {path.name for path in Path("run").iterdir()}
    own = {f"fastseq_{name}.json" for name in ("files", "run", "task")}
    assert files == {
        "config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
        "log.jsonl",
        "checkpoints",
        *own,
    }
    status, output, _ = command("evaluate run --src valid.en --tgt valid.ja")
    scores = re.fullmatch(r"BLEU ([\d.]+) nrefs:1\|case:mixed.*\nchrF2 ([\d.]+) .*\n", output)
    assert status == 0 and min(map(float, scores.groups())) > 85
    assert "|tok:none|" in command("evaluate run --src valid.en --tgt valid.ja --tokenize none")[1]


def test_untidy_files_give_the_clean_result_and_what_is_skipped_is_counted(corpus, command, compiled):
    command(f"{corpus} --max-steps 3 --out clean")
    for side, extra in ("en", ["", "a", "a"]), ("ja", ["", " ", "b " * 10000]):
        lines = [*extra, *Path(f"train.{side}").read_text().splitlines()]
        Path(f"train.{side}").write_bytes(("\ufeff" + "\r\n".join(lines)).encode())
    messages = command(f"{corpus} --max-steps 3")[2]
    assert (
        "2 training pairs skipped for an empty" in messages and "1 training pair skipped for a side of over" in messages
    )
    assert weights() == weights("clean")


def test_shift_jis_needs_its_name(corpus, command, refusal):
    Path("train.ja").write_bytes(Path("train.ja").read_text().replace("neko", "猫").encode("cp932"))
    assert "train.ja is not utf-8 text" in refusal(corpus)
    assert command(f"{corpus} --max-steps 1 --encoding cp932")[0] == 0
    assert len(fastseq.Tokenizer.load("run/tokenizer.json").encode("猫")) == 1


@pytest.mark.parametrize(
    ("files", "flags", "message"),
    [
        ({"valid.ja": "one\n"}, "", "valid.en has 30 lines but valid.ja has 1"),
        ({"train.en": "", "train.ja": "\n"}, "", "the training data is empty"),
        ({}, "--config nowhere", "nowhere: No such file"),
        ({}, "--data multi30k", "either --data or all of"),
        ({}, "--max-steps 0", "max_steps must be at least 1"),
        ({"run": ""}, "", "run is a file"),
        ({"small.toml": "[model"}, "", "cannot be read as TOML"),
        ({"small.toml": "[model]\nwidth = 3"}, "", "[model] has no setting 'width'"),
        ({"small.toml": "lr = 3"}, "", "'lr' is not a section"),
        ({"small.toml": "[model]\nd_model = 1_000_000"}, "", "there is room for"),
        ({"small.toml": "[model]\nn_heads = 'two'"}, "", "n_heads must be an integer"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_no_folder(corpus, refusal, files, flags, message):
    for name, text in files.items():
        Path(name).write_text(text, "utf-8")
    assert message in refusal(f"{corpus} {flags}") and not Path("run").is_dir()


def test_a_missing_extra_is_named(corpus, refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert 'pip install ".[text]"' in refusal(corpus)


def test_a_run_is_neither_overwritten_nor_resumed_as_another(corpus, command, refusal):
    command(f"{corpus} --max-steps 2")
    before = weights()
    assert "already holds a run" in refusal(corpus)
    assert "the run has seed = 0" in refusal(f"{corpus} --resume --seed 1")
    assert "other data" in refusal(f"{corpus.replace('valid.ja', 'valid.en')} --resume")
    assert weights() == before
    assert "resuming after step 2" in command(f"{corpus} --resume --max-steps 4")[2] and weights() != before


def test_a_run_that_stopped_before_its_first_checkpoint_says_so(corpus, command):
    command(f"{corpus} --max-steps 2")
    before = weights()
    for name in "checkpoints/last.safetensors", *json.loads(Path("run/fastseq_files.json").read_bytes())["files"]:
        os.remove(f"run/{name}")
    assert "no checkpoint yet" in command(f"{corpus} --resume --max-steps 2")[2] and weights() == before


@pytest.mark.skipif(sys.platform == "win32", reason="tests/cli/test_windows.py stops runs there")
@pytest.mark.parametrize(("stop", "status"), [("SIGKILL", -9), ("SIGINT", 130)])
def test_a_stopped_run_resumes_to_the_same_bits(corpus, command, stop, status, compiled):
    line = f"{corpus} --max-steps 300"
    with subprocess.Popen([sys.executable, "-m", "fastseq", *line.split()], stderr=subprocess.PIPE, text=True) as run:
        next(message for message in run.stderr if message.startswith("step 30, validation"))
        run.send_signal(getattr(signal, stop))
        assert "Traceback" not in run.stderr.read()
    assert run.returncode == status
    assert int(re.search(r"resuming after step (\d+)", command(f"{line} --resume")[2])[1]) < 300
    command(f"{line} --out whole")
    assert weights() == weights("whole")


def test_a_run_of_format_version_1_resumes(corpus, folder, command, compiled):
    line = corpus.replace("--config small.toml --preset tiny", "")
    assert "resuming after step 1500" in command(f"{line} --out {folder} --resume --max-steps 1502")[2]
    records = [json.loads(record) for record in (folder / "log.jsonl").read_text().splitlines()]
    first, *_, last = (record["valid_loss"] for record in records if "valid_loss" in record)
    assert records[-1]["step"] == 1502 and last < first


def test_without_validation_files_some_pairs_are_held_out(corpus, command, refusal):
    line = corpus.replace("--valid-src valid.en --valid-tgt valid.ja", "")
    assert "both of --valid-src, --valid-tgt, or neither" in refusal(f"{line} --valid-src valid.en")
    messages = command(f"{line} --max-steps 2")[2]
    assert "50 examples will be held out" in messages and "950 training pairs" in messages
    assert "resuming after step 2" in command(f"{line} --max-steps 3 --resume")[2]


def test_a_run_can_start_from_a_translator(corpus, folder, command, refusal, compiled):
    line = corpus.replace("--config small.toml --preset tiny", f"--init {folder}")
    assert "the initial model has vocab_size" in refusal(f"{line} --config small.toml")
    assert "needs a model to start from" in refusal(f"{corpus} --preset finetune")
    assert command(f"{line} --max-steps 3")[0] == 0
    assert weights() != weights(folder)
    shutil.rmtree(folder)
    assert command(f"{line} --max-steps 4 --preset finetune --resume")[0] == 0
    assert fastseq.Translator.load("run").translate(["the cat sees the dog"]) == ["neko ga inu o miru"]
