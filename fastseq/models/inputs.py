"""From the caller's ids to the rows that a stack takes."""

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends.contract import Array
from fastseq.backends.devices import array_module, on_device_of, to_cpu
from fastseq.layers.dropout import TimeDropout
from fastseq.layers.positions import LearnedPositions, SinusoidalPositions
from fastseq.layers.token_table import TokenTable


class RowDropout:
    """Dropout that is told each time whether to act, and copies nothing when it does not."""

    def __init__(self, ratio: float, name: str = "dropout") -> None:
        self.layer, self._acted = TimeDropout(checks.number(name, ratio, 0, 1, below_high=True)), False

    def forward(self, x: Array, training: bool) -> Array:
        self._acted = training and self.layer.dropout_ratio > 0
        return self.layer.forward(x) if self._acted else x

    def backward(self, dx: Array) -> Array:
        return self.layer.backward(dx) if self._acted else dx


class Input:
    """dropout(scale * embedding + position), over packed ids."""

    def __init__(
        self,
        table: TokenTable,
        scale: float,
        positions: SinusoidalPositions | LearnedPositions | None,
        dropout: RowDropout,
    ) -> None:
        self.table, self.scale, self.positions, self.dropout = table, scale, positions, dropout

    def checked(self, name: str, ids: Array, pad_id: int | None = None) -> Array:
        if (bad := checks.outlier(ids, 0, len(self.table.W))) is not None:
            padding = "" if pad_id is None else f" and pad_id is {pad_id}"
            raise IndexError(f"{name} holds id {bad}, but words are 0 to {len(self.table.W) - 1}{padding}")
        return ids.astype(np.int64)

    def forward(self, ids: Array, positions: Array, training: bool) -> Array:
        self._ids, x = ids, self.table.embed(ids, self.scale)
        return self.dropout.forward(x if self.positions is None else self.positions._forward(x, positions), training)

    def backward(self, dx: Array, accumulate: bool) -> None:
        dx = self.dropout.backward(dx)
        if isinstance(self.positions, LearnedPositions):
            self.positions._backward(dx)
        self.table.embed_backward(self._ids, self.scale, dx, accumulate)


def checked_labels(ts: ArrayLike, shape: tuple[int, ...], classes: int, real: Array | None = None) -> Array:
    """Those of the real steps, as int64 on the host. -1 is not scored."""
    labels = to_cpu(checks.integers("ts", ts, shape))
    labels = labels if real is None else labels[real]
    if (bad := checks.outlier(labels, -1, classes)) is not None:
        raise IndexError(f"ts holds label {bad}, but labels are 0 to {classes - 1}, or -1 for none")
    return labels.astype(np.int64)


def unpacked(rows: Array, real: Array) -> Array:
    """(R, D) -> (N, T, D), with zeros where `real` (N, T) is false"""
    if real.all():
        return rows.reshape(*real.shape, rows.shape[1])
    xs = array_module(rows).zeros((real.size, rows.shape[1]), rows.dtype)
    xs[on_device_of(rows, np.flatnonzero(real))] = rows
    return xs.reshape(*real.shape, rows.shape[1])
