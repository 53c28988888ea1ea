"""Writes the results of pytest-benchmark into the manual's tables, and redraws the chart. `make report` runs it.

    python -m benchmarks.report results.json

A table stands between the comments `<!-- table: NAME -->` and `<!-- end -->`. One with no results is left alone.
"""

import json
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.chart import chart
from benchmarks.checkpoints.cases import CASES, MORE_FAMILIES, TRAINING
from benchmarks.workloads import OPERATIONS, WORKLOAD_TITLES

DOCS = Path(__file__).parents[1] / "docs"
TITLES = {
    "torch": "PyTorch",
    "jax": "JAX",
    "book": "The book",
    "ctranslate2": "CTranslate2",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
}
FRAMEWORKS = "torch", "torch.compile", "jax"


class Result(NamedTuple):
    milliseconds: float
    megabytes: float | None


Results = dict[str, dict[str, Result]]  # by case, and then by library
Table = list[list[str]]  # its first row is the header


def results_of(saved: dict[str, Any], *tests: str) -> Results:
    """A peer gets its fastest setting. Each of fastseq's settings is kept apart."""
    results: Results = {}
    for run in saved["benchmarks"]:
        if run["name"].partition("[")[0] in tests:
            library = run["params"]["library"]
            library = library if library.startswith("fastseq") else re.sub(r"^([a-z0-9.]+)-.*", r"\1", library)
            result = Result(1e3 * run["stats"]["median"], run["extra_info"].get("peak_megabytes"))
            row = results.setdefault(run["group"], {})
            row[library] = min(result, row.get(library, result))
    return results


def number(value: float) -> str:
    return f"{value:.2f}" if value < 1 else f"{value:.1f}" if value < 10 else f"{value:,.0f}"


def time_of(result: Result) -> str:
    return number(result.milliseconds)


def memory_of(result: Result) -> str:
    return number(result.megabytes) if result.megabytes else ""


def time_and_memory(result: Result) -> str:
    return f"{time_of(result)} [{memory_of(result)}]".removesuffix(" []")


def speed_ups(results: Results, peers: Iterable[str] = (), ours: str = "fastseq") -> dict[str, float]:
    """How many times as fast fastseq is as the fastest of the peers, which by default are all the other libraries."""
    ratios = {}
    for name, row in results.items():
        times = [row[x].milliseconds for x in peers or row if x in row and not x.startswith("fastseq")]
        if times and ours in row:
            ratios[name] = min(times) / row[ours].milliseconds
    return ratios


def by_library(
    results: Results, title_of: Callable[[str], str] = str, cell: Callable[[Result], str] = time_of
) -> Table:
    libraries = list(dict.fromkeys(library for row in results.values() for library in row))
    rows = [[title_of(name), *(cell(row[x]) if x in row else "" for x in libraries)] for name, row in results.items()]
    return [["", *(TITLES.get(library, library) for library in libraries)], *rows]


def with_column(table: Table, title: str, cells: Iterable[str]) -> Table:
    return [[*row, cell] for row, cell in zip(table, [title, *cells], strict=True)]


def with_speed_ups(table: Table, results: Results, peers: Iterable[str] = ()) -> Table:
    for ours, title in ("fastseq", "Speed-up"), ("fastseq-bf16", "Speed-up in bf16"):
        if ratios := speed_ups(results, peers, ours):
            table = with_column(table, title, (f"{number(ratios[x])}x" if x in ratios else "" for x in results))
    return table


def relative(results: Results) -> Table:
    """Each variant beside the first one."""
    table = [["Work", "Variant", "Milliseconds", "Relative time"]]
    for title, row in results.items():
        first = next(iter(row.values()))
        for variant, result in row.items():
            ratio = f"{result.milliseconds / first.milliseconds:.2f}"
            table.append([title if result is first else "", variant, time_of(result), ratio])
    return table


def training_steps(results: Results, peak_flops: float) -> Table:
    table = by_library(results, lambda name: f"{WORKLOAD_TITLES[name]} (`{name}`)")
    shares = (
        f"{1e3 * OPERATIONS[name] / row['fastseq'].milliseconds / peak_flops:.0%}" if name in OPERATIONS else ""
        for name, row in results.items()
    )
    return with_column(with_speed_ups(table, results, FRAMEWORKS), "Share of peak", shares)


def checkpoints(results: Results, is_training: bool) -> Table:
    chosen = {name: row for name, row in results.items() if (CASES[name].work in TRAINING) == is_training}
    table = by_library(chosen, lambda x: f"{CASES[x].title}, {CASES[x].weights} (`{x}`)", time_and_memory)
    return with_speed_ups(table, chosen)


def speculation(saved: dict[str, Any]) -> Table:
    runs = [run for run in saved["benchmarks"] if run["name"].startswith("test_speculation[")]
    rows = [[x["group"], number(1e3 * x["stats"]["median"]), f"{x['extra_info']['speed_up']:.2f}x"] for x in runs]
    return [["", "With speculation", "Speed-up"], *rows]


def tables(saved: dict[str, Any]) -> dict[str, Table]:
    steps = {name: row for name, row in results_of(saved, "test_step").items() if "fastseq" in row}
    steps = {name: {x: result for x, result in row.items() if x != "reference"} for name, row in steps.items()}
    threads = {
        name: {"2 threads": row["fastseq"], "1 thread": row.pop("fastseq-1")}
        for name, row in steps.items()
        if "fastseq-1" in row
    }
    book = results_of(saved, "test_book_script")
    tasks = {  # each has its own peer
        title: {x if x.startswith("fastseq") else "Other library": result for x, result in row.items()}
        for title, row in results_of(saved, "test_task").items()
    }
    cases = results_of(saved, "test_checkpoint")
    more = {name: row for name, row in cases.items() if CASES[name].model in MORE_FAMILIES}
    start_up = results_of(saved, "test_start_up")
    serving = results_of(saved, "test_server", "test_first_token")
    return {
        "training steps": training_steps(steps, saved["peak_flops"]),
        "peak memory": by_library(steps, WORKLOAD_TITLES.__getitem__, memory_of),
        "threads": relative({WORKLOAD_TITLES[name]: row for name, row in threads.items()}),
        "fine-tuning": checkpoints(cases, is_training=True),
        "tasks": with_speed_ups(by_library(tasks), tasks),
        "inference": checkpoints({name: row for name, row in cases.items() if name not in more}, is_training=False),
        "more families": checkpoints(more, is_training=False),
        "serving": with_speed_ups(by_library(serving), serving),
        "speculation": speculation(saved),
        "batch size": by_library(results_of(saved, "test_batch_size")),
        "start-up": with_speed_ups(by_library(start_up), start_up),
        "own layers": relative(results_of(saved, "test_own_layer", "test_own_blocks", "test_freezing")),
        "beside NumPy": by_library(results_of(saved, "test_alternating")),
        "book scripts": with_speed_ups(by_library(book), book),
        "ranks": relative(results_of(saved, "test_ranks")),
    }


def markdown(table: Table) -> str:
    header, *rows = ("| " + " | ".join(row) + " |" for row in table)
    alignment = "".join("--:|" if re.fullmatch(r"[\d.,x% \[\]]*", cell) else "---|" for cell in table[1][1:])
    return "\n".join([header, f"|---|{alignment}", *rows]).replace("|  ", "| ")


def main(source: str) -> None:
    saved = json.loads(Path(source).read_bytes())
    facts = saved["machine_info"]["fastseq"]
    print(f"{facts['processor']}, {facts['isa']}, peak {saved['peak_flops'] / 1e9:.0f} GFLOP/s")
    if failed := [run["name"] for run in saved["benchmarks"] if not run["extra_info"].get("checked")]:
        sys.exit(f"these cases failed their checks, so nothing was written: {', '.join(failed)}")
    found = {name: markdown(table) for name, table in tables(saved).items() if len(table) > 1}
    for page in DOCS.glob("*.md"):
        text = page.read_text(encoding="utf-8")
        for name, table in found.items():
            text, count = re.subn(rf"(?s)(<!-- table: {name} -->).*?(<!-- end -->)", rf"\1\n\n{table}\n\n\2", text)
            if count:
                print(f"wrote the table {name!r} in {page.name}")
                page.write_text(text, encoding="utf-8")
    if steps := results_of(saved, "test_step"):
        panels = {
            "Against the fastest of PyTorch, torch.compile and JAX": speed_ups(steps, FRAMEWORKS),
            "Against the book's NumPy code": speed_ups(steps, ["book"]),
        }
        chart(panels, f"{facts['processor']}, {facts['threads']} threads").savefig(DOCS / "speed.png", dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 2 else sys.exit(__doc__)
