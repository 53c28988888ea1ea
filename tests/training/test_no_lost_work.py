"""A run's work is never lost, and only the holder of a folder's lock writes there."""

import json
import shutil
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import fastseq
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu import isa, precision
from fastseq.data import running_text
from fastseq.training.report import read_log
from tests.helpers import FIXTURES, assert_same_bits, run_python
from tests.models.catalog import FAMILIES, TS, XS
from tests.tasks.language.test_commands import train as lm_command
from tests.tasks.language.test_commands import workplace  # noqa: F401
from tests.tasks.translation.conftest import corpus  # noqa: F401
from tests.training.small import Net, stop_at, train, trained


def test_a_run_that_is_slow_to_read_its_text_has_the_folder_already(monkeypatch, refusal):
    reading, go_on = threading.Event(), threading.Event()
    usual = running_text.checksum

    def slowly(*arguments):
        reading.set()
        go_on.wait(60)
        return usual(*arguments)

    monkeypatch.setattr(running_text, "checksum", slowly)
    settings = {"model": {"d_model": 8, "n_layers": 1}, "training": {"max_steps": 1}}
    first = threading.Thread(target=lambda: fastseq.train_lm("text", "run", settings=settings, progress=False))
    first.start()
    try:
        reading.wait(60)
        for flags in "", "--resume":
            assert "another run is using run" in refusal(f"{lm_command('gpt', 1)} {flags}")
        with pytest.raises(FileExistsError, match="another run is using"):
            FAMILIES["gpt"].model().save_pretrained("run")
        assert [path.name for path in Path("run").iterdir()] == [".fastseq.lock"]
    finally:
        go_on.set()
        first.join()
    assert fastseq.TextGenerator.load("run").model.table.W.shape[1] == 8


@pytest.mark.parametrize(
    "damage",
    [
        lambda log: log[: len(log) // 2],
        lambda log: log[:-3],
        lambda log: log[:5],
        lambda log: log[:-20] + bytes(20),
        lambda log: log.replace(b"\n", b"\r\n"),
        lambda log: log[:40] + log,  # as the first release left one that it had resumed
    ],
)
def test_a_log_that_was_cut_short_is_no_obstacle(damage):
    train(Net(), out="run", callback=stop_at(6))
    Path("run/log.jsonl").write_bytes(damage(Path("run/log.jsonl").read_bytes()))
    train(Net(), out="run", resume=True, callback=stop_at(9))
    assert_same_bits(trained(out="run", resume=True), trained())
    assert read_log("run/log.jsonl")[-1]["step"] == 12


@pytest.mark.parametrize("name", ["checkpoints/step-6.safetensors", "model.safetensors"])
def test_nor_is_a_damaged_file_that_the_run_can_do_without(name):
    batch = [(np.ones((5, 4), "f"), np.zeros(5, int))]
    train(Net(), out="run", valid=batch, callback=stop_at(6))
    Path("run", name).write_bytes(b"cut")
    if name == "model.safetensors":  # which could as well be a file of the user's
        with pytest.raises(FileExistsError, match="move it away"):
            train(Net(), out="run", valid=batch, resume=True)
        Path("run", name).unlink()
    assert train(Net(), out="run", valid=batch, resume=True, plan={"max_steps": 7}).steps == 7
    Net().load_params("run/model.safetensors")


def test_a_bad_batch_costs_no_earlier_step(compiled):
    good = [(XS, TS), (TS, XS)] * 3
    model, whole = FAMILIES["xl"].model(), FAMILIES["xl"].model()
    with pytest.raises(IndexError):
        train(model, batches=[*good[:5], (XS, TS + 99)], out="run")
    steps = []
    train(model, batches=good, out="run", resume=True, callback=lambda record, _: steps.append(record["step"]))
    train(whole, batches=good)
    assert steps[0] == 6
    assert_same_bits(model.params, whole.params)


@pytest.mark.parametrize("flags", ["", "--resume"])
@pytest.mark.parametrize("task", ["lm", "translation"])
def test_after_a_nan_before_the_first_checkpoint_the_corrected_command_runs(task, flags, corpus, command):  # noqa: F811
    line = lm_command("gpt", 9) if task == "lm" else f"{corpus} --max-steps 9"
    Path("wild.toml").write_text("optimizer.lr = 1e30\nmodel.d_model = 8")
    status, _, messages = command(f"{line} --config wild.toml")
    assert status == 1 and "lower lr" in messages
    assert command(f"{line} {flags}")[0] == 0


@pytest.mark.parametrize("flags", ["", "--resume"])
def test_so_does_another_command_over_a_run_that_was_killed_before_it(flags, command):
    kill = "import os; from fastseq.training.loop import Run; Run.step = lambda *_: os._exit(9)"
    run_python(f"{kill}; from fastseq.cli import main; main({lm_command('gpt', 2).split()})", check=False)
    assert Path("run/fastseq_run.json").exists()
    assert command(f"{lm_command('lstm', 2)} {flags}")[0] == 0
    assert isinstance(fastseq.TextGenerator.load("run").model, fastseq.BetterRnnlm)


def test_another_runs_tokenizer_is_refused(corpus, command, refusal):  # noqa: F811
    command(lm_command("gpt", 1, "lm"))
    command(f"{corpus} --max-steps 1")
    for folder in "lm", "run":
        path = Path(folder, "tokenizer.json")
        content = json.loads(path.read_bytes())
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
        assert command("translate run" if folder == "run" else "generate lm --max-tokens 1")[0] == 0
        ids = content["model"]["vocab"]
        first, second = list(ids)[-2:]
        ids[first], ids[second] = ids[second], ids[first]
        path.write_text(json.dumps(content))
    shutil.copy(FIXTURES / "translator_v1" / "tokenizer.json", "saved")
    for line in "generate lm", "translate run":
        assert "is not the file that was saved with this model" in refusal(line)
    for line in f"{lm_command('gpt', 2, 'lm')} --resume", f"{corpus} --resume":
        assert "tokenizer.json would be lost" in refusal(line)
    assert "is not the tokenizer that this model was trained with" in refusal("generate saved")


@pytest.mark.parametrize("suffix", ["npz", "npy", "pt", "bin", "safetensor"])
def test_a_name_that_promises_another_format_gets_the_pickle_and_a_warning(suffix):
    Net().save_params("m.pkl")
    with pytest.warns(UserWarning, match="pickle of float16"):
        Net().save_params(f"m.{suffix}")
    assert Path(f"m.{suffix}").read_bytes() == Path("m.pkl").read_bytes()


def test_a_resumed_run_keeps_its_precision_unless_it_is_given_another(monkeypatch, capfd):
    isa.select("scalar")  # which can imitate bfloat16 anywhere
    monkeypatch.setattr(precision, "has_bf16", kernels.has_bf16)
    seen = []

    def go_on_to(step):
        def callback(record, _):
            seen.append(fastseq.get_precision())
            return record["step"] == step

        train(Net(), out="run", resume=True, callback=callback, progress=True)

    with precision.unless_chosen("bf16"):
        go_on_to(1)
    go_on_to(2)
    assert fastseq.get_precision() == "float32"
    fastseq.set_precision("float32")
    go_on_to(3)
    assert seen == ["bf16", "bf16", "float32"] and "was in bf16, and continues in float32" in capfd.readouterr().err


def test_a_run_whose_folder_was_moved_writes_nothing_at_its_old_name():
    def move(record, model):
        assert record["step"] == 1
        Path("moved").rename("elsewhere")
        Path("moved").mkdir()

    model, plan = fastseq.Rnnlm(5, 2, 2), fastseq.TrainingPlan(max_steps=3, checkpoint_every=1)
    with pytest.raises(FileNotFoundError, match="was moved"):
        fastseq.fit(model, fastseq.SGD(), [([[1]], [[2]])], plan, callback=move, out="moved", progress=False)
    assert not list(Path().glob("moved/*"))


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_pool_that_a_metric_forks_can_be_stopped():
    run_python("""
        import multiprocessing, time, fastseq
        def metric(model):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                pool.apply_async(time.sleep, [1000]), time.sleep(0.2)
            return 0
        plan = fastseq.TrainingPlan(max_steps=1, checkpoint_every=1)
        fastseq.fit(fastseq.Rnnlm(5, 2, 2), fastseq.SGD(), [([[1]], [[2]])], plan, metrics={"m": metric})
    """)
