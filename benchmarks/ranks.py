"""Times the translator's training on one rank and on two, each with one thread, and estimates how far it scales.

python -m benchmarks.ranks    # needs mpiexec, and Multi30k
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import fastseq
from fastseq.config import processor_name
from fastseq.training.report import read_log

STEPS, ROUNDS = 30, 2
GIGABITS, RANKS = (1, 10, 100), (2, 8, 32)


def measure(ranks: int) -> tuple[float, float, int]:
    """-> tokens a second, seconds a step, and the bytes of the gradients. The first record is a warm-up."""
    with tempfile.TemporaryDirectory() as folder:
        out, config = Path(folder, "run"), Path(folder, "config.toml")
        config.write_text("[training]\nlog_every = 5\n")
        command = f"-m fastseq train translation --data multi30k --max-steps {STEPS}".split()
        subprocess.run(
            ["mpiexec", "-n", str(ranks), sys.executable, *command, "--config", config, "--out", out],
            env=os.environ | {"FASTSEQ_NUM_THREADS": "1"},
            check=True,
            stderr=subprocess.DEVNULL,
        )
        first, *records = (record for record in read_log(out / "log.jsonl") if "loss" in record)
        seconds = (records[-1]["seconds"] - first["seconds"]) / (STEPS - first["step"])
        size = sum(param.nbytes for param in fastseq.Translator.load(out).model.params)
        return statistics.median(record["tokens_per_second"] for record in records), seconds, size


def speed_up(ranks: int, seconds: float, size: int, gigabits: float) -> float:
    """A ring all-reduce sends 2 (n - 1) / n times the gradients over each link, after backward has ended."""
    return ranks * seconds / (seconds + 2 * (ranks - 1) / ranks * 8 * size / (gigabits * 1e9))


def main() -> None:
    print(processor_name())
    rounds = [(measure(1), measure(2)) for _ in range(ROUNDS)]
    (alone, seconds, size), (together, *_) = (max(runs) for runs in zip(*rounds, strict=True))
    print(f"one rank {alone:,.0f} tokens/s, two {together:,.0f}: {together / alone:.2f}x")
    print(f"estimated speed-ups, from {seconds:.3f} s a step and {size / 1e6:.1f} MB of gradients:")
    for gigabits in GIGABITS:
        print(f"{gigabits:4} Gbit/s:", *(f"{speed_up(n, seconds, size, gigabits):5.1f}x on {n}" for n in RANKS))


if __name__ == "__main__":
    main()
