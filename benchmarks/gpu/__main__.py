"""Builds fastseq in place, times it on a GPU beside PyTorch, runs the GPU tests, and writes one report.

It takes at most eight minutes, uses only the packages that this Python has, and needs no network.
"""

import argparse
import importlib.util
import os
import signal
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu.report import all_is_well, page
from benchmarks.gpu.rows import OURS, ROWS, packages_for
from benchmarks.gpu.stages import ROOT, Outcome, Stage, run_stages

SECONDS = 470  # for all the stages
MOST_TEST_PROCESSES = 8
PYTHON = sys.executable


def timing_stages(workload: str, model: str, sizes: list[str]) -> list[Stage]:
    libraries = [name for name in (OURS, *ROWS[workload].aims) if name != "book" or os.environ.get("BOOK_DIR")]
    command = [PYTHON, "-m", "benchmarks.gpu.measure", *sizes, workload]
    seconds = ROWS[workload].seconds
    return [Stage(f"{workload} {x}", [*command, x, model], seconds, packages_for(workload, x)) for x in libraries]


def pytest_command(folder: str, select: str) -> list[str]:
    command = [PYTHON, "-m", "pytest", "tests/cuda", "--gpu", "-k", select, f"--basetemp={folder}/tests"]
    command += ["--quiet", "--tb=short", "--color=no", "--maxfail=200", "-p", "no:cacheprovider"]
    command += ["--continue-on-collection-errors"]
    if importlib.util.find_spec("xdist"):  # CuPy compiles hundreds of small kernels on its first run
        command += ["--numprocesses=auto", f"--maxprocesses={MOST_TEST_PROCESSES}"]
    return command


def plan(options: argparse.Namespace, folder: str) -> list[Stage]:
    """The tests come last, so that they get all the time that is left."""
    sizes = ["--tiny"] if options.tiny else []
    model = f"{folder}/model"
    stages = []
    if "build" not in options.skip:
        stages.append(Stage("build", [PYTHON, "setup.py", "build_ext", "--inplace"], 125, ["Cython", "setuptools"]))
    workloads = [name for name in ROWS if name not in options.skip]
    if {"lora", "decode"} & set(workloads):
        stages.append(Stage("random model", [PYTHON, "-m", "benchmarks.gpu.random_model", model, *sizes], 15))
    for workload in workloads:
        stages += timing_stages(workload, model, sizes)
    if "tests" not in options.skip:
        packages = ["cupy", "hypothesis", "pytest", "pytest_benchmark"]
        stages.append(Stage("tests", pytest_command(folder, options.select), 130, packages))
    spare = SECONDS - sum(stage.seconds for stage in stages)  # which the first stage passes on
    return [Stage("machine", [PYTHON, "-m", "benchmarks.gpu.machine"], spare), *stages]


def environment() -> dict[str, str]:
    """Settings that would change what is measured are dropped."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("FASTSEQ_")}
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    settings = {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1", "CUPY_TF32": "0"}
    return kept | settings | {"FASTSEQ_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    default = ROOT / "build" / "gpu-report.md"
    parser.add_argument("--out", type=Path, default=default, help="the report (default: build/gpu-report.md)")
    parser.add_argument("--skip", nargs="+", default=[], choices=["build", *ROWS, "tests"], help="stages to leave out")
    parser.add_argument("--select", default="", metavar="EXPRESSION", help="which tests to run, as in pytest's -k")
    parser.add_argument("--tiny", action="store_true", help="time tiny models, to check this command itself")
    return parser


def main() -> int:
    parser = make_parser()
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the running stage is ended too
    outcomes: list[Outcome] = []
    with tempfile.TemporaryDirectory() as folder:
        stages = plan(options, folder)
        names = [stage.name for stage in stages]
        try:
            options.out.parent.mkdir(parents=True, exist_ok=True)
            options.out.write_text(page(outcomes, names, options.tiny), encoding="utf-8")
        except OSError as error:
            parser.error(f"the report cannot be written: {error}")
        for outcome in run_stages(stages, environment()):
            outcomes.append(outcome)
            options.out.write_text(page(outcomes, names, options.tiny), encoding="utf-8")
            print(f"{outcome.name}: {outcome.status} ({outcome.seconds:.0f} s)", flush=True)
    if not importlib.util.find_spec("cupy"):
        print('CuPy is not installed. On a machine with an NVIDIA GPU, run: pip install ".[cuda12,compile,test]"')
    print(f"wrote {options.out}")
    return 0 if all_is_well(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
