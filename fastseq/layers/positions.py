"""Layers that tell each step where it is."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastseq import checks
from fastseq.backends import backend_for
from fastseq.backends.contract import Array
from fastseq.backends.devices import on_device_of, to_cpu
from fastseq.layers.base import Layer, Like, as_rows, as_weight, copied, default_attribute, list_entry
from fastseq.layers.protocol.calling import fusable
from fastseq.layers.sequences import Sequences, only_one_layout, steps_or_rows


def sinusoids(start: int, end: int, width: int) -> Array:
    """(end - start, width), in float64: sines in the even columns and cosines in the odd ones."""
    angles = np.arange(start, end)[:, None] / 10000 ** (np.arange(width) // 2 * 2 / max(width, 1))
    return np.where(np.arange(width) % 2, np.cos(angles), np.sin(angles))


def table_rows(count: int) -> int:
    """A tape has room for as many steps, so it is recorded again whenever a table that it reads has to grow."""
    return max(1 << (count - 1).bit_length(), 256)


def first_rows(layer: Layer, make: Callable[[int, int, int], Array], count: int, width: int, like: Array) -> Array:
    """At least `count` rows of the table make(start, end, width), which the layer keeps for its next call."""
    table = vars(layer).get("_cached_table")
    wanted = type(like), like.dtype, width
    if table is None or len(table) < count or (type(table), table.dtype, table.shape[1]) != wanted:
        table = on_device_of(like, make(0, table_rows(count), width).astype(like.dtype))
        vars(layer)["_cached_table"] = table
    return table


class Lookup(NamedTuple):
    """A table, and the row of it for each step."""

    table: Array
    rows: Array  # on the host


class PositionLayer(Layer):
    uses_cache = True
    _needs_steps = True

    def _positions(self, xs: Array, start: int, seq: Sequences | None) -> Array:
        start = checks.whole_number("start", start, 0)
        only_one_layout(seq, start=start or None)
        return np.tile(np.arange(start, start + xs.shape[1]), len(xs)) if seq is None else seq.positions

    def _look_up(self, make: Callable[[int, int, int], Array], positions: Array, width: int, like: Array) -> Lookup:
        end = int(positions.max(initial=0)) + 1
        if end > 1 << 16 and (start := int(positions.min())) > end // 2:  # not worth a table from 0
            return Lookup(on_device_of(like, make(start, end, width).astype(like.dtype)), positions - start)
        return Lookup(first_rows(self, make, end, width, like), positions)


def _plus_rows(xs: Array, lookup: Lookup) -> Array:
    backend = backend_for(xs)
    vectors = backend.embedding_forward(lookup.table, on_device_of(xs, lookup.rows))
    return backend.add_dropped(as_rows(xs), vectors, None).reshape(xs.shape)


class SinusoidalPositions(PositionLayer):
    """Adds sin(t / 10000^(2i / D)) to column 2i of xs (N, T, D), and the cosine to the next. t begins at `start`."""

    def __init__(self) -> None:
        super().__init__()

    def forward(self, xs: ArrayLike, start: int = 0, *, seq: Sequences | None = None) -> Array:
        """(N, T, D), or the rows of `seq` -> the same"""
        xs = steps_or_rows("xs", xs, seq, "D", None)
        lookup = self._look_up(sinusoids, self._positions(xs, start, seq), xs.shape[-1], xs)
        self._keep(Like.of(xs))
        return _plus_rows(xs, lookup)

    def backward(self, dout: ArrayLike) -> Array:
        return copied(self._recall().checked("dout", dout))


class PositionPass(NamedTuple):
    lookup: Lookup
    shape: tuple[int, ...]


class LearnedPositions(PositionLayer):
    """Adds row `start` + t of W (max_len, D) to step t of xs (N, T, D)."""

    W = list_entry("params", 0)

    def __init__(self, W: Array) -> None:
        checks.weight("W", W)
        super().__init__(W=W)

    @default_attribute
    def max_len(self) -> int:
        return len(self._own_params[0])

    def _check_weights(self) -> list[Array]:
        return [as_weight("W", self._own_params[0], ("max_len", "D"))]

    def forward(self, xs: ArrayLike, start: int = 0, *, seq: Sequences | None = None) -> Array:
        """(N, T, D), or the rows of `seq` -> the same"""
        (W,) = self._weights()
        xs = steps_or_rows("xs", xs, seq, W.shape[1], W)
        lookup = Lookup(W, self._positions(xs, start, seq))
        if (last := lookup.rows.max(initial=-1)) >= len(W):
            raise ValueError(f"xs reaches position {last}, but W has rows for only {len(W)} positions")
        self._keep(PositionPass(lookup, xs.shape))
        return _plus_rows(xs, lookup)

    def backward(self, dout: ArrayLike) -> Array:
        last: PositionPass = self._recall()
        W = last.lookup.table
        dout = checks.floats("dout", dout, last.shape, W)
        (dW,) = self._gradients([W])
        if dW is not None:
            backend_for(W).embedding_backward(on_device_of(W, last.lookup.rows), as_rows(dout), dW)
        return copied(dout)


class Turn(NamedTuple):
    """The cosines and sines for each of some rows, on their device."""

    table: Array
    positions: Array

    def apply(self, x: Array, out: Array, inverse: bool = False) -> Array:
        backend_for(x).rotate(x, self.table, self.positions, inverse, out)
        return out


class RotaryPass(NamedTuple):
    turn: Turn
    shape: tuple[int, ...]


class RotaryPositions(PositionLayer):
    """Turns each head by its step's position t (Su et al., 2021), so that q . k depends on their distance alone.

    Column i of a head pairs with column i + head_width / 2, as in Llama, and the pair turns by the angle
    t * frequencies[i]. Those are base^(-2i / head_width), unless they are given. It is an attention layer's `rotary`.
    """

    def __init__(self, head_width: int, base: float = 10000.0, *, frequencies: ArrayLike | None = None) -> None:
        super().__init__()
        if checks.whole_number("head_width", head_width, 2) % 2:
            raise ValueError(
                f"head_width is {head_width}, but must be even, since rotary positions turn columns in pairs; "
                "in a model it is usually d_model / n_heads"
            )
        if frequencies is None:
            frequencies = checks.positive("base", base) ** (-np.arange(0, head_width, 2) / head_width)
        self._frequencies = to_cpu(checks.floats("frequencies", frequencies, (head_width // 2,))).tolist()

    @property
    def head_width(self) -> int:
        return 2 * len(self._frequencies)

    def _cosines_and_sines(self, start: int, end: int, width: int) -> Array:
        angles = np.outer(np.arange(start, end), self._frequencies)
        return np.hstack([np.cos(angles), np.sin(angles)])

    def _turn(self, positions: Array, like: Array) -> Turn:
        lookup = self._look_up(self._cosines_and_sines, positions, self.head_width, like)
        return Turn(lookup.table, on_device_of(like, lookup.rows))

    @fusable
    def forward(self, xs: ArrayLike, start: int = 0, *, seq: Sequences | None = None) -> Array:
        """(N, T, heads * head_width), or the rows of `seq` -> the same"""
        xs = steps_or_rows("xs", xs, seq, "D", None)
        if xs.shape[-1] % self.head_width:
            raise ValueError(f"xs has width {xs.shape[-1]}, which is no whole number of heads of {self.head_width}")
        turn = self._turn(self._positions(xs, start, seq), xs)
        self._keep(RotaryPass(turn, xs.shape))
        rows = as_rows(xs)
        return turn.apply(rows, backend_for(rows).empty(rows.shape, rows)).reshape(xs.shape)

    @fusable
    def backward(self, dout: ArrayLike) -> Array:
        last: RotaryPass = self._recall()
        rows = as_rows(checks.floats("dout", dout, last.shape, last.turn.table))
        return last.turn.apply(rows, backend_for(rows).empty(rows.shape, rows), inverse=True).reshape(last.shape)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.head_width})"


class ALiBi(Layer):
    """A `score_bias` that falls in a line with distance, at another slope in each head (Press et al., 2022)."""

    def __init__(self, n_heads: int) -> None:
        super().__init__()
        count = 1 << checks.whole_number("n_heads", n_heads, 1).bit_length() - 1  # a power of two
        between = np.arange(n_heads - count) + 0.5  # further heads take every other slope of twice as many
        self.slopes = (2.0 ** (-8 * np.r_[np.arange(1, count + 1), between] / count)).tolist()

    def forward(self, distances: ArrayLike) -> Array:
        """A key's position less its query's, (K,) -> (heads, K): -slope * |distance|"""
        distances = to_cpu(checks.integers("distances", distances, ("K",)))
        return -np.outer(self.slopes, np.abs(distances))

    def backward(self, dout: ArrayLike) -> None:
        """It has nothing to learn."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.slopes)})"
