"""Whole commands: the time from a new process to the first token, and training over MPI."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks.checkpoints.cases import SMOLLM
from benchmarks.checkpoints.inputs import TinyInputs
from benchmarks.timing import record, require_package, timed_by_worker
from fastseq import TextGenerator, datasets
from fastseq.training.report import read_log

PROMPT = "the market in the"
WITH_TRANSFORMERS = """
import sys, transformers
name, prompt = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.AutoModelForCausalLM.from_pretrained(name)
(ids,) = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=1, do_sample=False)
print(tokenizer.decode(ids), flush=True)
"""


@timed_by_worker
@pytest.mark.filterwarnings("ignore::fastseq.TextWarning")
@pytest.mark.parametrize("library", ["fastseq", "transformers"])
def test_start_up(benchmark, library, pytestconfig, tmp_path):
    model = TinyInputs(SMOLLM, tmp_path).model if pytestconfig.getoption("tiny") else SMOLLM
    arguments = ["-m", "fastseq", "generate", model, "--prompt", PROMPT, "--max-tokens=1", "--temperature=0"]
    if library == "transformers":
        require_package(library)
        arguments = ["-c", WITH_TRANSFORMERS, model, PROMPT]
    expected = PROMPT + TextGenerator.load(model).generate(PROMPT, 1, temperature=0)

    def seconds_to_first_line():
        started = time.perf_counter()
        with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True) as process:
            line = process.stdout.readline()
            seconds = time.perf_counter() - started
        assert line.strip() == expected.strip()
        return seconds

    record(benchmark, seconds_to_first_line, "From a new process to SmolLM2-135M's first token", rounds=5)
    benchmark.extra_info["checked"] = True


@timed_by_worker
@pytest.mark.parametrize("library", ["1 process", "2 processes"])
def test_ranks(benchmark, library, pytestconfig, tmp_path):
    """Each process has one thread and its own batch, so the time is for a fixed number of tokens."""
    mpiexec = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    if mpiexec is None:
        pytest.skip("mpiexec is not installed")
    is_tiny = pytestconfig.getoption("tiny")
    (tmp_path / "text").write_text("".join(f"{i} {i + 1}\n" for i in range(50)))
    (tmp_path / "config.toml").write_text("[training]\nlog_every = 5\nwarmup_steps = 5\n")
    sources, targets = [tmp_path / "text"] * 2 if is_tiny else datasets.multi30k()
    options = ["--src", sources, "--tgt", targets, "--config", tmp_path / "config.toml", "--out", tmp_path / "run"]
    options += ["--max-steps=20", "--preset", "tiny" if is_tiny else "fast"]
    command = [mpiexec, "-n", library[0], sys.executable, "-m", "fastseq", "train", "translation", *options]
    subprocess.run(command, env=os.environ | {"FASTSEQ_NUM_THREADS": "1"}, check=True)

    first, *others = (entry for entry in read_log(tmp_path / "run" / "log.jsonl") if "loss" in entry)
    speeds = iter(entry["tokens_per_second"] for entry in others)
    record(benchmark, lambda: 10_000 / next(speeds), "The default translator trains on 10,000 tokens", len(others))
    assert others[-1]["loss"] < first["loss"]
    benchmark.extra_info["checked"] = True
