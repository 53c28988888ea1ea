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
PEERS = "torch", "torch.compile", "jax"
WORKLOAD_TITLES = {
    "xent": "Softmax cross-entropy",
    "output_loss": "Output layer with its loss",
    "embedding": "Embedding layer",
    "lstm": "LSTM layer",
    "attention": "Causal attention",
    "padded_attention": "Attention with padding",
    "rnnlm": "LSTM language model",
    "better_rnnlm": "Two-layer LSTM language model",
    "attention_seq2seq": "Seq2seq with attention",
    "cbow": "word2vec (CBOW)",
    "sparse_cbow": "word2vec with sparse updates",
    "transformer": "Transformer",
}
LONGEST_BAR = 11  # a larger speed-up gets a broken bar
RIVALS = {"Against the fastest of PyTorch, torch.compile and JAX": PEERS, "Against the book's NumPy code": ("book",)}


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
    lines = [["Workload", *titles], *([f"{WORKLOAD_TITLES[name]} (`{name}`)", *cells] for name, cells in rows.items())]
    head, *body = ("| " + " | ".join(cells) + " |" for cells in lines)
    return "\n".join([head, "|---|" + "--:|" * len(titles), *body]).replace("|  ", "| ")


def tables(results: Results, libraries: list[str], flops: float) -> str:
    times, memory = {}, {}
    ratios = speed_ups(results, PEERS)
    for name, row in results.items():
        own = row["fastseq"].milliseconds
        found = [row.get(library, (None, None)) for library in libraries]
        times[name] = [
            *(figure(milliseconds) for milliseconds, _ in found),
            f"{ratios[name]:.1f}x" if name in ratios else "",
            f"{1e3 * OPERATIONS[name] / own / flops:.0%}" if name in OPERATIONS else "",
        ]
        memory[name] = [figure(megabytes) for _, megabytes in found]
    titles = [TITLES[library] for library in libraries]
    timing = table([*titles, "Speed-up", "Share of peak"], times)
    return f"Milliseconds:\n\n{timing}\n\nPeak resident megabytes:\n\n{table(titles, memory)}"


def speed_ups(results: Results, peers: tuple[str, ...]) -> dict[str, float]:
    """For each workload that any of the peers ran, how many times as fast fastseq is as the fastest of them."""
    times = {name: [row[peer].milliseconds for peer in peers if peer in row] for name, row in results.items()}
    return {name: min(found) / results[name]["fastseq"].milliseconds for name, found in times.items() if found}


def chart(panels: dict[str, dict[str, float]], machine: str) -> Figure:
    """Each panel has a title, and the speed-up of each workload."""
    names = [name for name in WORKLOAD_TITLES if any(name in ratios for ratios in panels.values())]
    whole = Figure((9, 1 + 0.28 * len(names)), layout="constrained")
    whole.suptitle(f"How many times as fast a training step is in fastseq ({machine})", fontsize=11)
    for axes, (title, ratios) in zip(whole.subplots(1, 2, sharey=True), panels.items(), strict=True):
        lengths = [min(ratios.get(name, 0), LONGEST_BAR) for name in names]
        bars = axes.barh([WORKLOAD_TITLES[name] for name in names], lengths)
        labels = [f"{figure(ratios[name])}x" if name in ratios else "" for name in names]
        axes.bar_label(bars, labels, padding=3, fontsize=9)
        for place, name in enumerate(names):
            if ratios.get(name, 0) > LONGEST_BAR:
                axes.text(0.85 * LONGEST_BAR, place, "//", color="white", va="center", fontsize=16)
        axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
        axes.set(xlim=(0, 1.15 * LONGEST_BAR), ylim=(len(names) - 0.5, -0.5), frame_on=False)
        axes.set_xticks([1], ["same speed"])
        axes.set_title(title, fontsize=10)
        axes.tick_params(length=0, labelsize=9)
    return whole


def main(source: str, image: str) -> None:
    saved = json.loads(Path(source).read_bytes())
    if not (results := checked_results(saved)):
        sys.exit(f"{source} holds no result of fastseq from test_libraries.py")
    libraries = [library for library in TITLES if any(library in row for row in results.values())]
    facts = saved["machine_info"]["fastseq"]
    machine = (
        f"{facts['processor']}, {facts['isa']}, {facts['threads']} threads, peak {facts['flops'] / 1e9:.0f} GFLOP/s"
    )
    print(f"{machine}\n\n{tables(results, libraries, facts['flops'])}")
    panels = {title: speed_ups(results, peers) for title, peers in RIVALS.items()}
    chart(panels, f"{facts['processor']}, {facts['threads']} threads").savefig(image, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 3 else sys.exit(__doc__)
