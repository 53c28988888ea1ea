"""The `fast` presets against `laptop` and `char`: each whole command's time, and its result on the validation set.

    python -m benchmarks.time_to_quality OUT [--baseline PYTHON] [--task translation] [--task lm]

They take turns. PYTHON runs the older presets, so it may be an environment with another version of fastseq.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import fastseq


class Task(NamedTuple):
    data: str
    older_preset: str


TASKS = {"translation": Task("multi30k", "laptop"), "lm": Task("shakespeare", "char")}


def seconds_to_train(python: str, task: str, preset: str, out: Path) -> float:
    options = ["--data", TASKS[task].data, "--preset", preset, "--out", out]
    began = time.perf_counter()
    subprocess.run([python, "-P", "-m", "fastseq", "train", task, *options], check=True)
    return time.perf_counter() - began


def quality(task: str, folder: Path) -> str:
    if task == "lm":
        last_record = json.loads(fastseq.read_lines(folder / "log.jsonl")[-1])
        return f"loss {last_record['final_loss']:.3f}"
    sources, references = fastseq.read_parallel(*fastseq.datasets.multi30k("valid"))
    return f"BLEU {fastseq.bleu(fastseq.Translator.load(folder).translate(sources), references).score:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--baseline", default=sys.executable, metavar="PYTHON")
    parser.add_argument("--task", action="append", choices=TASKS)
    options = parser.parse_args()
    for task in options.task or TASKS:
        for preset, python in {TASKS[task].older_preset: options.baseline, "fast": sys.executable}.items():
            folder = options.out / f"{task}-{preset}"
            seconds = seconds_to_train(python, task, preset, folder)
            print(f"{task:12} {preset:7} {seconds:6.0f} s, validation {quality(task, folder)}", flush=True)


if __name__ == "__main__":
    main()
