"""The book's own scripts, unedited, under `python` and under `fastseq run`.

BOOK_DIR names a checkout, with the three Penn Treebank files in `dataset/`. The clock is read as a script's progress
lines appear, so loading is left out, and the script is stopped once it has printed enough.
"""

import functools
import os
import re
import shutil
import subprocess
import sys
import time
from typing import NamedTuple

import pytest

from benchmarks.timing import record, timed_by_worker


class Span(NamedTuple):
    start: str  # the line that starts the clock
    end: str  # the line that stops it
    steps: int  # between the two


def iterations(first, last):
    return Span(rf"iter {first} /", rf"iter {last} /", last - first)


def epochs(last, length):
    return Span("epoch 1 ", f"epoch {last} ", (last - 1) * length)


SCRIPTS = {
    "ch01/train.py": epochs(300, 10),
    "ch01/train_custom_loop.py": epochs(300, 10),
    "ch03/train.py": epochs(1000, 2),
    "ch04/train.py": iterations(21, 121),
    "ch05/train.py": epochs(100, 19),
    "ch05/train_custom_loop.py": epochs(100, 19),
    "ch06/train_rnnlm.py": iterations(21, 81),
    "ch06/train_better_rnnlm.py": iterations(1, 21),
    "ch07/train_seq2seq.py": iterations(21, 221),
    "ch08/train.py": iterations(1, 41),
}
# Dropout and negative sampling use other random numbers than the book's, and rounding errors add up. The script with
# dropout prints a perplexity of 3,300 to 5,200 over five seeds, and would print 10,000 if it learned nothing.
TOLERANCES = dict.fromkeys(SCRIPTS, 0.25) | {"ch06/train_better_rnnlm.py": 0.6}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A function that gives a script's seconds for each step, and the last loss or perplexity that it printed."""
    if not os.environ.get("BOOK_DIR"):
        pytest.skip("BOOK_DIR does not name a checkout of the book's code")
    book = tmp_path_factory.mktemp("book")
    shutil.copytree(os.environ["BOOK_DIR"], book, ignore=shutil.ignore_patterns(".git", "*.zip"), dirs_exist_ok=True)
    (book / "sitecustomize.py").write_text("import numpy\nnumpy.random.seed(0)\n")

    @functools.cache
    def measured(script, library):
        span = SCRIPTS[script]
        needs_chapter_7 = library == "python" and script.startswith("ch08")
        paths = [str(book), *[str(book / "ch07")] * needs_chapter_7, *sys.path]
        env = os.environ | {"MPLBACKEND": "Agg", "PYTHONUTF8": "1", "PYTHONPATH": os.pathsep.join(paths)}
        command = [sys.executable, "-u", *(["-m", "fastseq", "run"] if library == "fastseq" else []), book / script]
        with subprocess.Popen(
            command, cwd=(book / script).parent, env=env, stdout=subprocess.PIPE, text=True
        ) as process:
            next(line for line in process.stdout if re.search(span.start, line))
            started = time.perf_counter()
            last = next(line for line in process.stdout if re.search(span.end, line))
            seconds = time.perf_counter() - started
            process.kill()
        return seconds / span.steps, float(last.split()[-1])

    return measured


@timed_by_worker
@pytest.mark.parametrize("library", ["python", "fastseq"])
@pytest.mark.parametrize("workload", SCRIPTS)
def test_book_script(benchmark, workload, library, run):
    seconds, loss = run(workload, library)
    record(benchmark, lambda: seconds, f"`{workload}`")
    if library == "fastseq":
        assert loss == pytest.approx(run(workload, "python")[1], rel=TOLERANCES[workload])
    benchmark.extra_info["checked"] = True
