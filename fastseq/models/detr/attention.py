"""Attention that is told where things are at every layer: positions go into its queries and keys, not its values."""

from typing import NamedTuple

import numpy as np

from fastseq import Fresh, Layer, Memory, ScaledDotProductAttention, Sequences, checks
from fastseq.models.bases.hints import Array


class Placed(Sequences):
    """Sequences whose every row has a vector that says where it is. Those gather a gradient, as a memory does."""

    places: Memory
    real: Array  # (N, T), on the host

    @classmethod
    def at(cls, real: Array, places: Array, learned: bool) -> "Placed":
        """`places` is (N, T, D)."""
        seq = cls.masked(real)
        seq.real = real
        seq.places = Memory(seq.pack(places), Sequences(seq.lengths), needs_gradient=learned)
        return seq

    def add_gradient(self, dplaces: Array) -> None:
        if self.places.needs_gradient:
            self.places.add_gradient(dplaces)


def grid_waves(real: Array, width: int) -> Array:
    """real (N, H, W) -> (N, H, W, width): waves of how far down its picture each cell is, and then how far across."""
    columns = np.arange(width // 2)
    rates = 10000.0 ** -(columns // 2 * 2 / (width // 2))
    halves = []
    for axis in 1, 2:
        counted = real.cumsum(axis=axis)
        shares = counted / (counted.max(axis=axis, keepdims=True) + 1e-6)
        distinct, which = np.unique(shares, return_inverse=True)  # about one for each row or column
        angles = np.outer(2 * np.pi * distinct, rates)
        halves.append(np.where(columns % 2, np.cos(angles), np.sin(angles))[which.reshape(real.shape)])
    return np.concatenate(halves, axis=3)


class PlacedPass(NamedTuple):
    queries: Placed
    keys: Placed
    memory: Memory | None


class PlacedAttention(Layer):
    """Of rows (R, D) to themselves or to a `memory`. Both have a `Placed` for their seq."""

    def __init__(self, fresh: Fresh, n_heads: int, dropout: float) -> None:
        super().__init__()
        D = fresh.d_model
        if D % checks.whole_number("n_heads", n_heads, 1):
            raise ValueError(f"d_model is {D}, which is no whole number of {n_heads} heads")
        self.n_heads = n_heads
        self.q_proj = fresh.affine(D, D)
        self.k_proj = fresh.affine(D, D)
        self.v_proj = fresh.affine(D, D)
        self.mixing = ScaledDotProductAttention(
            False, checks.number("attention_dropout", dropout, 0, 1, below_high=True)
        )
        self.out_proj = fresh.affine(D, D)

    @property
    def dropout_ratio(self) -> float:
        return self.mixing.dropout_ratio

    def _heads(self, rows: Array, seq: Sequences) -> Array:
        """(R, D) -> (N, heads, T, D / heads)"""
        return seq.unpack(rows).reshape(*seq.shape, self.n_heads, rows.shape[1] // self.n_heads).transpose(0, 2, 1, 3)

    def _rows(self, heads: Array, seq: Sequences) -> Array:
        """The reverse."""
        return seq.pack(heads.transpose(0, 2, 1, 3).reshape(*seq.shape, self.n_heads * heads.shape[3]))

    def forward(self, x: Array, memory: Memory | None = None, *, seq: Placed) -> Array:
        source = x if memory is None else memory.rows
        keys = seq if memory is None else memory.seq
        assert isinstance(keys, Placed)
        placed_x = x + seq.places.rows
        placed_source = placed_x if memory is None else source + keys.places.rows
        q = self._heads(self.q_proj.forward(placed_x), seq)
        k = self._heads(self.k_proj.forward(placed_source), keys)
        v = self._heads(self.v_proj.forward(source), keys)
        mixed = self.mixing.forward(q, k, v, keys.real[:, None, None] if keys.padded else None)
        out = self.out_proj.forward(self._rows(mixed, seq))
        self.save_for_backward(PlacedPass(seq, keys, memory))
        return out

    def backward(self, dout: Array) -> Array:
        last: PlacedPass = self.saved_for_backward()
        dq, dk, dv = self.mixing.backward(self._heads(self.out_proj.backward(dout), last.queries))
        dplaced_x = self.q_proj.backward(self._rows(dq, last.queries))
        dplaced_source = self.k_proj.backward(self._rows(dk, last.keys))
        last.queries.add_gradient(dplaced_x)
        last.keys.add_gradient(dplaced_source)
        dsource = dplaced_source + self.v_proj.backward(self._rows(dv, last.keys))
        if last.memory is None:
            return dplaced_x + dsource
        last.memory.add_gradient(dsource)
        return dplaced_x

    def __repr__(self) -> str:
        return f"{type(self).__name__}(n_heads={self.n_heads})"
