"""Times the translator's training on one rank and on two, each with one thread.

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


def main() -> None:
    print(processor_name())
    rounds = [(measure(1), measure(2)) for _ in range(ROUNDS)]
    (alone, seconds, size), (together, *_) = (max(runs) for runs in zip(*rounds, strict=True))
    print(f"one rank {alone:,.0f} tokens/s, two {together:,.0f}: {together / alone:.2f}x")
    print(f"{seconds:.3f} s a step alone, and {size / 1e6:.1f} MB of gradients")


if __name__ == "__main__":
    main()
