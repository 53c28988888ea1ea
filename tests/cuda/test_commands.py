import re
import shutil

import pytest

import fastseq
from tests.book.runner.conftest import Checkout
from tests.helpers import FIXTURES, assert_close
from tests.tasks.language.test_commands import SENTENCES, SMALL
from tests.tasks.translation.conftest import corpus  # noqa: F401
from tests.training.test_mpi import assert_like_one_process


def test_a_translation_run_moves_between_devices(corpus, command, launched):  # noqa: F811
    for out, devices in ("run", ["cuda", "cpu", "cuda"]), ("host", ["cpu"] * 3):
        for steps, device in enumerate(devices, 1):
            assert command(f"{corpus} --max-steps {steps} --device {device} --resume --out {out}")[0] == 0
    moved, host = (fastseq.Translator.load(out).model for out in ("run", "host"))
    assert_close(*(model.predict([[5, 6, 7]], [[0, 8, 9]]) for model in (moved, host)), 1e-3)


@pytest.mark.parametrize("arch", ["gpt", "xl", "lstm"])
def test_a_language_model_resumes_on_the_other_device(tmp_path, monkeypatch, command, launched, arch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text(SENTENCES * 60)
    (tmp_path / "small.toml").write_text(SMALL.format("" if arch == "lstm" else "n_layers = 1"))
    for steps, device in (1, "cuda"), (2, "cpu"), (3, "cuda"):
        line = f"train lm --text text --arch {arch} --config small.toml --out run --resume"
        assert command(f"{line} --max-steps {steps} --device {device}")[0] == 0
    outputs = (command(f"evaluate run --text text --device {device}")[1] for device in ("cuda", "cpu"))
    assert_close(*(float(re.match(r"loss ([\d.]+)", output)[1]) for output in outputs), 1e-4)


@pytest.mark.parametrize(
    ("fixture", "line"),
    [("translator_v1", "translate {}"), ("language_model_v1", "generate {} --seed 1 --max-tokens 9")],
)
def test_decoding_commands(tmp_path, command, launched, fixture, line):
    line = line.format(shutil.copytree(FIXTURES / fixture, tmp_path / "model"))
    status, output, _ = command(f"{line} --device cuda", b"the cat sees the dog\n")
    assert status == 0 and output == command(line, b"the cat sees the dog\n")[1]


def test_cupy_without_a_gpu(cupy, monkeypatch, refusal):
    def fail():
        raise RuntimeError("cudaErrorNoDevice")

    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", fail)
    assert "with its driver?): cudaErrorNoDevice" in refusal("train lm --text none --out none --device cuda")


def test_the_books_switch_puts_its_models_on_the_gpu(cupy, tmp_path):
    checkout = Checkout(tmp_path)
    checkout.edit("common/np.py", "import numpy as np", "import cupy as np")
    script = """
        from common import config
        config.GPU = True
        from ch07.rnnlm_gen import RnnlmGen
        from common.time_layers import *
        model = RnnlmGen(9, 4, 4)
        print(type(model).__name__, type(model.params[0]) is np.ndarray, len(model.generate(1, None, 5)))
    """
    done = checkout.run(script)
    assert done.stdout == "RnnlmGen True 5\n" and "kept" not in done.stderr


def test_two_ranks_on_the_device(cupy, tmp_path):
    assert_like_one_process(tmp_path, 2, 1, gpu=True)
