"""Sequences laid end to end as rows, so that padding costs no work."""

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.backends.devices import on_device_of, to_cpu
from fastseq.layers.base import as_rows


class Packing:
    """Which steps of a batch (N, T) are real. Sequence n has the rows offsets[n] to offsets[n + 1]."""

    def __init__(self, lengths: Array, steps: int) -> None:
        self.lengths, self.shape = lengths, (len(lengths), steps)
        self.offsets = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=self.offsets[1:])
        self.full = bool(self.offsets[-1] == len(lengths) * steps)

    @classmethod
    def of(cls, shape: tuple[int, ...], lengths: ArrayLike | None = None, name: str = "lengths") -> "Packing":
        """For an array (N, T, ...), and the caller's lengths if there are any."""
        N, T = shape[:2]
        if lengths is None:
            return cls(np.full(N, T), T)
        return cls(checks.lengths(to_cpu(checks.array(name, lengths)), N, T, np.empty(0), name), T)

    @cached_property
    def positions(self) -> Array:
        """Each row's step in its sequence."""
        return np.arange(self.offsets[-1]) - self.offsets[:-1].repeat(self.lengths)

    @cached_property
    def _places(self) -> Array:
        N, T = self.shape
        return self.positions + (np.arange(N) * T).repeat(self.lengths)

    def span(self, n: int) -> slice:
        return slice(self.offsets[n], self.offsets[n + 1])

    def pack(self, xs: Array) -> Array:
        """(N, T, D) -> (R, D)"""
        if self.full:
            return as_rows(xs)
        return backend_for(xs).embedding_forward(as_rows(xs), on_device_of(xs, self._places))

    def unpack(self, rows: Array) -> Array:
        """(R, D) -> (N, T, D), with zeros for padding"""
        shape = *self.shape, rows.shape[1]
        if self.full:
            return rows.reshape(shape)
        xs = backend_for(rows).empty(shape, rows)
        backend_for(rows).embedding_backward(on_device_of(rows, self._places), rows, as_rows(xs))
        return xs
