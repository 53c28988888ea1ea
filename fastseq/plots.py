"""Learning curves and attention maps, as matplotlib figures. They are shown, unless they are saved to a `path`."""

import math
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.devices import to_cpu
from fastseq.extras import require
from fastseq.files import StrPath
from fastseq.training.checkpoints import LOG
from fastseq.training.report import Record, read_log

MOST_LABELS, MOST_HEADS, PANELS_IN_A_ROW = 300, 64, 4


def _figure(path: StrPath | None, size: tuple[float, float]) -> Any:
    make = require("matplotlib.pyplot").figure if path is None else require("matplotlib.figure").Figure
    return make(figsize=size, layout="constrained")


def _deliver(figure: Any, path: StrPath | None) -> Any:
    if path is None:
        require("matplotlib.pyplot").show()
    else:
        figure.savefig(path)
    return figure


def plot_learning_curves(log: StrPath | Sequence[Record], path: StrPath | None = None) -> Any:
    """The training and validation losses, from a run's folder, its `log.jsonl` or a `TrainingResult.log`."""
    records = read_log(Path(log) / LOG if Path(log).is_dir() else log) if isinstance(log, str | PathLike) else log
    curves = {key: [(each["step"], each[key]) for each in records if key in each] for key in ("loss", "valid_loss")}
    if not any(curves.values()):
        raise ValueError("the log holds no losses yet")
    figure = _figure(path, (6, 4))
    axes = figure.subplots()
    for key, label, style in ("loss", "training", "-"), ("valid_loss", "validation", "o-"):
        if curves[key]:
            axes.plot(*zip(*curves[key], strict=True), style, label=label)
    axes.set(xlabel="step", ylabel="loss")
    axes.legend()
    return _deliver(figure, path)


def plot_attention(
    weights: ArrayLike, source: Sequence[str], target: Sequence[str], path: StrPath | None = None
) -> Any:
    """weights (T, S), or (heads, T, S) for a panel each, labelled with the S source and T target tokens."""
    weights = to_cpu(checks.reals("weights", weights))
    checks.shape("weights", weights, ("heads", len(target), len(source))[weights.ndim != 3 :])
    maps = weights if weights.ndim == 3 else weights[None]
    if not maps.size or len(maps) > MOST_HEADS or max(maps.shape[1:]) > MOST_LABELS:
        raise ValueError(
            f"weights has shape {weights.shape}; 1 to {MOST_HEADS} heads of 1 to {MOST_LABELS} tokens can be drawn"
        )
    columns, rows = min(len(maps), PANELS_IN_A_ROW), math.ceil(len(maps) / PANELS_IN_A_ROW)
    figure = _figure(path, (columns * (1.5 + 0.25 * len(source)), rows * (1.5 + 0.25 * len(target))))
    for head, values in enumerate(maps):
        axes = figure.add_subplot(rows, columns, head + 1, title=f"head {head}" if weights.ndim == 3 else "")
        axes.imshow(values, cmap="Blues", vmin=0)
        axes.set_xticks(range(len(source)), source, rotation=90, parse_math=False)  # "$5 or $6" is no formula
        axes.set_yticks(range(len(target)), target, parse_math=False)
    return _deliver(figure, path)
