"""Times the book's own scripts, unedited, under `python` and under `fastseq run`.

    python -m benchmarks.book_scripts CHECKOUT [SCRIPT ...]

The checkout needs the three Penn Treebank files in `dataset/`. Its scripts run in a copy. The clock is read as their
progress lines appear, so loading is left out, and a script is stopped once it has printed enough.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple


class Timing(NamedTuple):
    start: str  # the line that starts the clock
    end: str  # the line that stops it
    units: int  # how much work lies between
    unit: str = "iteration"


def iterations(first: int, last: int) -> Timing:
    return Timing(rf"iter {first} /", rf"iter {last} /", last - first)


def epochs(last: int, length: int) -> Timing:
    return Timing("epoch 1 ", f"epoch {last} ", (last - 1) * length)


SCRIPTS = {
    "ch01/train.py": epochs(300, 10),
    "ch01/train_custom_loop.py": epochs(300, 10),
    "ch02/count_method_big.py": Timing(r"^1\.0% done", r"^6\.0% done", 5, "1% of ppmi"),
    "ch03/train.py": epochs(1000, 2),
    "ch04/train.py": iterations(21, 221),
    "ch05/train.py": epochs(100, 19),
    "ch05/train_custom_loop.py": epochs(100, 19),
    "ch06/train_rnnlm.py": iterations(21, 121),
    "ch06/train_better_rnnlm.py": iterations(1, 21),
    "ch07/train_seq2seq.py": Timing("iter 1 /", "val acc", 1, "epoch"),
    "ch08/train.py": Timing("iter 1 /", "val acc", 1, "epoch"),
}


def seconds_per_unit(script: Path, timing: Timing, fast: bool) -> float:
    env = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
    env |= {"MPLBACKEND": "Agg", "PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}
    if not fast and script.parent.name == "ch08":
        env["PYTHONPATH"] = str(script.parents[1] / "ch07")
    command = [sys.executable, *(["-m", "fastseq", "run"] if fast else []), script.name]
    with subprocess.Popen(
        command, cwd=script.parent, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8"
    ) as process:
        started, lines = None, []
        for line in process.stdout or []:
            lines.append(line)
            if started is None and re.search(timing.start, line):
                started = time.perf_counter()
            elif started is not None and re.search(timing.end, line):
                elapsed = time.perf_counter() - started
                process.kill()
                return elapsed / timing.units
    sys.exit(f"{' '.join(command)} ended early:\n{''.join(lines[-20:])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("scripts", nargs="*", default=list(SCRIPTS), help=f"any of {', '.join(SCRIPTS)}")
    parser.add_argument("--rounds", type=int, default=2, help="the two take turns, and each keeps its best time")
    options = parser.parse_intermixed_args()
    if unknown := set(options.scripts) - set(SCRIPTS):
        parser.error(f"there is no timing for {', '.join(unknown)}")

    with tempfile.TemporaryDirectory() as folder:
        book = Path(shutil.copytree(options.checkout, f"{folder}/book", ignore=shutil.ignore_patterns(".git", "*.zip")))
        print(f"{'milliseconds':28} {'for each':12} {'python':>12} {'fastseq run':>12} {'speed-up':>9}")
        for name in options.scripts:
            timing = SCRIPTS[name]
            rounds = [
                [1e3 * seconds_per_unit(book / name, timing, fast) for fast in (False, True)]
                for _ in range(options.rounds)
            ]
            plain, fast = map(min, zip(*rounds, strict=True))
            print(f"{name:28} {timing.unit:12} {plain:12.2f} {fast:12.2f} {plain / fast:8.1f}x", flush=True)


if __name__ == "__main__":
    main()
