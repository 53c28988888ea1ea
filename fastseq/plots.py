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
from fastseq.io.layout import LOG
from fastseq.training.report import Record, read_log

MAX_LABELS, MAX_HEADS, PANELS_PER_ROW = 300, 64, 4
MAX_METRICS = 63


def _figure(path: StrPath | None, size: tuple[float, float]) -> Any:
    make = require("matplotlib.pyplot").figure if path is None else require("matplotlib.figure").Figure
    return make(figsize=size, layout="constrained")


def _show_or_save(figure: Any, path: StrPath | None) -> Any:
    if path is None:
        require("matplotlib.pyplot").show()
    else:
        figure.savefig(path)
    return figure


def _metric_curves(records: Sequence[Record]) -> dict[str, dict[int, float]]:
    """Returns the metric values by name and then by step. A value that was not finite leaves a gap in the curve."""
    curves: dict[str, dict[int, float]] = {}
    for record in records:
        for name, value in record.get("metrics", {}).items():
            curves.setdefault(name, {})[record["step"]] = math.nan if value is None else value
    return curves


def plot_learning_curves(log: StrPath | Sequence[Record], path: StrPath | None = None) -> Any:
    """Plot the training and validation loss of a run, with one more panel for each metric.

    This function needs the ``plot`` extra.

    Parameters
    ----------
    log : str, path or list of dict
        A run's folder, its ``log.jsonl``, or the `log` that `fit` returns. It may have up to 63 metrics.
    path : str or path, optional
        Save the figure to this file instead of showing it.

    Returns
    -------
    matplotlib.figure.Figure
    """
    records = read_log(Path(log) / LOG if Path(log).is_dir() else log) if isinstance(log, str | PathLike) else log
    losses = {key: [(each["step"], each[key]) for each in records if key in each] for key in ("loss", "valid_loss")}
    metrics = _metric_curves(records)
    if not any(losses.values()) and not metrics:
        raise ValueError("the log holds no losses yet")
    if len(metrics) > MAX_METRICS:
        raise ValueError(f"the log holds {len(metrics)} metrics; up to {MAX_METRICS} can be drawn")
    panels = 1 + len(metrics)
    columns = min(panels, PANELS_PER_ROW)
    rows = math.ceil(panels / columns)
    figure = _figure(path, (6 * columns, 4 * rows))

    axes = figure.add_subplot(rows, columns, 1, xlabel="step", ylabel="loss")
    for key, label, style in ("loss", "training", "-"), ("valid_loss", "validation", "o-"):
        if losses[key]:
            axes.plot(*zip(*losses[key], strict=True), style, label=label)
    if axes.lines:
        axes.legend()
    for panel, (name, curve) in enumerate(metrics.items(), 2):
        axes = figure.add_subplot(rows, columns, panel, xlabel="step")
        axes.plot(list(curve), list(curve.values()), "o-", color="C1")
        axes.set_ylabel(name, parse_math=False, usetex=False)  # "cost in $ per $" is not a formula
    return _show_or_save(figure, path)


def plot_attention(
    weights: ArrayLike, source: Sequence[str], target: Sequence[str], path: StrPath | None = None
) -> Any:
    """Plot attention weights as a heat map, with one panel for each head.

    This function needs the ``plot`` extra. matplotlib's default font has no Japanese characters, so for those name
    another font in ``matplotlib.rcParams["font.family"]``.

    Parameters
    ----------
    weights : array of shape (T, S) or (heads, T, S)
        Up to 64 heads, and up to 300 tokens on each side.
    source : list of str
        The S source tokens, which label the columns.
    target : list of str
        The T target tokens, which label the rows.
    path : str or path, optional
        Save the figure to this file instead of showing it.

    Returns
    -------
    matplotlib.figure.Figure
    """
    weights = to_cpu(checks.reals("weights", weights))
    checks.shape("weights", weights, ("heads", len(target), len(source))[weights.ndim != 3 :])
    maps = weights if weights.ndim == 3 else weights[None]
    if not maps.size or len(maps) > MAX_HEADS or max(maps.shape[1:]) > MAX_LABELS:
        raise ValueError(
            f"weights has shape {weights.shape}; 1 to {MAX_HEADS} heads of 1 to {MAX_LABELS} tokens can be drawn"
        )
    columns, rows = min(len(maps), PANELS_PER_ROW), math.ceil(len(maps) / PANELS_PER_ROW)
    figure = _figure(path, (columns * (1.5 + 0.25 * len(source)), rows * (1.5 + 0.25 * len(target))))
    for head, values in enumerate(maps):
        axes = figure.add_subplot(rows, columns, head + 1, title=f"head {head}" if weights.ndim == 3 else "")
        axes.imshow(values, cmap="Blues", vmin=0)
        axes.set_xticks(range(len(source)), source, rotation=90, parse_math=False)  # "$5 or $6" is not a formula
        axes.set_yticks(range(len(target)), target, parse_math=False)
    return _show_or_save(figure, path)
