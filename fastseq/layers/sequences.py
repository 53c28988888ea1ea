"""Sequences laid end to end as rows, so that padding costs no work."""

from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.backends.devices import on_device_of, to_cpu
from fastseq.layers.base import as_rows, copied

if TYPE_CHECKING:
    from fastseq.layers.attention.kv_cache import Cache

_HOST = np.empty(0)


class Sequences:
    """Says which of some rows (R, D) form a sequence. It is the `seq` of a `forward`.

    Sequence n has the rows `offsets[n]` to `offsets[n + 1]`. `shape` is the (N, T) of the batch that they came from,
    and `padded` is whether any of its steps was left out. All its arrays are on the host.
    """

    cache: "Cache | None" = None  # while decoding, when the rows are only the newest steps
    memory: "Memory | None" = None  # what a decoder attends to

    def __init__(self, lengths: ArrayLike, steps: int | None = None, *, memory: "Memory | None" = None) -> None:
        """Each sequence stands at the start of its `steps`, which are as many as the longest has by default."""
        lengths = to_cpu(checks.integers("lengths", lengths, ("N",)))
        steps = int(lengths.max(initial=0)) if steps is None else checks.whole_number("steps", steps, 0)
        self._lay_out(checks.lengths(lengths, len(lengths), steps, _HOST), steps)
        if memory is not None and not isinstance(memory, Memory):
            raise TypeError(f"memory must be a Memory, not {type(memory).__name__}")
        self.memory = memory

    def _lay_out(self, lengths: Array, steps: int) -> None:
        self.lengths = lengths
        self.shape = len(lengths), steps
        self.offsets = np.zeros(len(lengths) + 1, np.int64)
        lengths.cumsum(out=self.offsets[1:])
        self.rows = int(self.offsets[-1])
        self.padded = self.rows < len(lengths) * steps

    @classmethod
    def _unchecked(cls, lengths: Array, steps: int) -> Self:
        seq = cls.__new__(cls)
        seq._lay_out(lengths, steps)
        return seq

    @classmethod
    def of(cls, xs: ArrayLike, lengths: ArrayLike | None = None) -> Self:
        """For a batch (N, T, ...), of which `lengths` says how many steps are real."""
        return cls._of_batch(checks.array("xs", xs), lengths, "lengths")

    @classmethod
    def _of_batch(cls, xs: Array, lengths: ArrayLike | None, name: str) -> Self:
        if xs.ndim < 2:
            raise ValueError(f"xs has shape {xs.shape}, but (N, T, ...) is needed")
        N, T = xs.shape[:2]
        if lengths is None:
            return cls._unchecked(np.full(N, T), T)
        return cls._unchecked(checks.lengths(to_cpu(checks.array(name, lengths)), N, T, _HOST, name), T)

    @classmethod
    def masked(cls, mask: ArrayLike, *, keep_positions: bool = False) -> Self:
        """For a batch whose real steps are where `mask` (N, T) is true. Their positions close up, unless kept."""
        flags = to_cpu(checks.array("mask", mask))
        checks.shape("mask", flags, ("N", "T"))
        if flags.size and (flags.dtype.kind not in "biu" or checks.outlier(flags, 0, 2) is not None):
            raise ValueError("mask must hold booleans, or the integers 0 and 1, with True or 1 at real tokens")
        seq = cls._unchecked(np.count_nonzero(flags, axis=1), flags.shape[1])
        seq._places = np.flatnonzero(flags)
        if keep_positions:
            seq.positions = flags.nonzero()[1]
        return seq

    @cached_property
    def positions(self) -> Array:
        """Each row's step in its sequence, (R,). While decoding, it counts the cached steps too."""
        return self._steps

    @cached_property
    def _steps(self) -> Array:
        return np.arange(self.rows) - self.offsets[:-1].repeat(self.lengths)

    @cached_property
    def _places(self) -> Array:
        """Where each row stands among the N T steps."""
        N, T = self.shape
        return self._steps + (np.arange(N) * T).repeat(self.lengths)

    def _closed_up(self) -> "Sequences":
        """The same sequences, each at the start of its steps."""
        return Sequences._unchecked(self.lengths, self.shape[1]) if self.padded else self

    def span(self, n: int) -> slice:
        """The rows of sequence n."""
        return slice(self.offsets[n], self.offsets[n + 1])

    def pack(self, xs: ArrayLike) -> Array:
        """(N, T, ...) -> (R, ...), for states, ids or labels. It may be a view."""
        xs = checks.array("xs", xs)
        checks.shape("xs", xs, (*self.shape, *xs.shape[2:]))
        steps = xs.reshape(xs.shape[0] * xs.shape[1], *xs.shape[2:])
        if not self.padded:
            return steps
        if steps.ndim == 2 and steps.dtype.kind == "f":
            return backend_for(steps).embedding_forward(steps, on_device_of(steps, self._places))
        return steps[on_device_of(steps, self._places)]

    def unpack(self, rows: ArrayLike) -> Array:
        """(R, D) -> (N, T, D), with zeros for padding. It may be a view."""
        rows = checks.floats("rows", rows, (self.rows, "D"))
        shape = *self.shape, rows.shape[1]
        if not self.padded:
            return rows.reshape(shape)
        backend = backend_for(rows)
        xs = backend.empty(shape, rows)
        backend.embedding_backward(on_device_of(rows, self._places), rows, as_rows(xs))
        return xs

    def __repr__(self) -> str:
        return f"Sequences({len(self.lengths)} of up to {self.shape[1]} steps, in {self.rows} rows)"


class Memory:
    """An encoder's output as rows (S, D), and their `seq`. The layers that attend to it add up its gradient here."""

    def __init__(self, rows: ArrayLike, seq: Sequences, needs_gradient: bool = True) -> None:
        self.seq = checked_seq(seq)
        self._rows = checks.floats("rows", rows, (seq.rows, "D"))
        self.needs_gradient = checks.flag("needs_gradient", needs_gradient)
        self._gradient: Array | None = None
        self._reads = 0  # which show whether a layer that should attend to it does

    @property
    def rows(self) -> Array:
        self._reads += 1
        return self._rows

    def add_gradient(self, drows: ArrayLike) -> None:
        self._take_over_gradient(copied(checks.floats("drows", drows, self.rows.shape, self.rows)))

    def _take_over_gradient(self, drows: Array) -> None:
        """For an array that nobody else holds."""
        drows = checks.floats("drows", drows, self.rows.shape, self.rows)
        if self._gradient is None:
            self._gradient = drows
        else:
            backend_for(drows).add_scaled(self._gradient, drows, 1.0)

    def clear_gradient(self) -> None:
        self._gradient = None

    def take_gradient(self) -> Array:
        """The sum so far, which then starts again."""
        gradient = self._gradient
        self.clear_gradient()
        if gradient is None:
            gradient = backend_for(self.rows).empty(self.rows.shape, self.rows)
            gradient.fill(0)
        return gradient


def checked_seq(seq: Any) -> Sequences:
    if not isinstance(seq, Sequences):
        raise TypeError(f"seq must be a Sequences, not {type(seq).__name__}")
    return seq


def steps_or_rows(name: str, xs: ArrayLike, seq: Sequences | None, width: int | str, like: Array | None) -> Array:
    """The checked input of a layer over time: (N, T, D), or with `seq` its rows (R, D)."""
    if seq is not None:
        return checks.floats(name, xs, (checked_seq(seq).rows, width), like)
    xs = checks.floats(name, xs, like=like)
    if xs.ndim == 2:
        raise ValueError(
            f"{name} has shape {xs.shape}, but (N, T, {width}) is needed; if these are packed rows, pass their seq"
        )
    checks.shape(name, xs, ("N", "T", width))
    return xs


def only_one_layout(seq: Sequences | None, **others: Any) -> None:
    for name, value in others.items():
        if seq is not None and value is not None:
            raise ValueError(f"{name} cannot be given with seq, which already says where the sequences are")
