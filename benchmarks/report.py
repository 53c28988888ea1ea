"""A table and a chart of the libraries, from the results of pytest-benchmark. `make report` does both steps.

pytest benchmarks/test_libraries.py --benchmark-json results.json
python -m benchmarks.report results.json chart.png
"""

import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from benchmarks.workloads import OPERATIONS

TITLES = {
    "fastseq": "fastseq",
    "torch": "PyTorch",
    "torch.compile": "torch.compile",
    "jax": "JAX",
    "book": "The book",
    "fastseq-bf16": "fastseq, bf16",
    "torch-bf16": "PyTorch, bf16",
}
PEERS, PANELS_ACROSS = ("torch", "torch.compile", "jax"), 3


class Result(NamedTuple):
    milliseconds: float
    megabytes: float | None


Results = dict[str, dict[str, Result]]  # by workload, then library


def checked_results(saved: dict[str, Any]) -> Results:
    results: Results = {}
    for run in saved["benchmarks"]:
        if run["extra_info"].get("checked") and (library := run["params"]["library"]) in TITLES:
            result = Result(1e3 * run["stats"]["median"], run["extra_info"]["peak_megabytes"])
            results.setdefault(run["params"]["workload"], {})[library] = result
    return {name: row for name, row in results.items() if "fastseq" in row}


def figure(value: float | None) -> str:
    return "" if value is None else f"{value:.1f}" if value < 10 else f"{value:,.0f}"


def table(titles: list[str], rows: dict[str, list[str]]) -> str:
    lines = [["Workload", *titles], *([f"`{name}`", *cells] for name, cells in rows.items())]
    head, *body = ("| " + " | ".join(cells) + " |" for cells in lines)
    return "\n".join([head, "|---|" + "--:|" * len(titles), *body]).replace("|  ", "| ")


def tables(results: Results, libraries: list[str], flops: float) -> str:
    times, memory = {}, {}
    for name, row in results.items():
        own, peers = row["fastseq"].milliseconds, [row[peer].milliseconds for peer in PEERS if peer in row]
        found = [row.get(library, (None, None)) for library in libraries]
        times[name] = [
            *(figure(milliseconds) for milliseconds, _ in found),
            f"{min(peers) / own:.1f}x" if peers else "",
            f"{1e3 * OPERATIONS[name] / own / flops:.0%}" if name in OPERATIONS else "",
        ]
        memory[name] = [figure(megabytes) for _, megabytes in found]
    titles = [TITLES[library] for library in libraries]
    timing = table([*titles, "Speed-up", "Share of peak"], times)
    return f"Milliseconds:\n\n{timing}\n\nPeak resident megabytes:\n\n{table(titles, memory)}"


def chart(results: Results, libraries: list[str], machine: str) -> Figure:
    down = -(-len(results) // PANELS_ACROSS)
    whole = Figure((9, 0.4 + down * (0.4 + 0.2 * len(libraries))), layout="constrained")
    whole.suptitle(f"Milliseconds a step; shorter is better. {machine}", fontsize=10)
    for place, (name, row) in enumerate(results.items()):
        axes, times = whole.add_subplot(down, PANELS_ACROSS, place + 1), {x: row[x][0] for x in libraries if x in row}
        colours = ["tab:blue" if library.startswith("fastseq") else "silver" for library in times]
        bars = axes.barh([TITLES[library] for library in times], list(times.values()), color=colours)
        axes.bar_label(bars, list(map(figure, times.values())), padding=2, fontsize=8)
        axes.set(xticks=[], xlim=(0, 1.25 * max(times.values())), ylim=(len(libraries) - 0.5, -0.5), frame_on=False)
        axes.set_title(name, fontsize=9, fontweight="bold", loc="left")
        axes.tick_params(length=0, labelsize=8)
    return whole


def main(source: str, picture: str) -> None:
    saved = json.loads(Path(source).read_bytes())
    if not (results := checked_results(saved)):
        sys.exit(f"{source} holds no result of fastseq from test_libraries.py")
    libraries = [library for library in TITLES if any(library in row for row in results.values())]
    facts = saved["machine_info"]["fastseq"]
    machine = (
        f"{facts['processor']}, {facts['isa']}, {facts['threads']} threads, peak {facts['flops'] / 1e9:.0f} GFLOP/s"
    )
    print(f"{machine}\n\n{tables(results, libraries, facts['flops'])}")
    chart(results, libraries, machine).savefig(picture, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__)
