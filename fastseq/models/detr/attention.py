"""Attention that adds position embeddings to its queries and keys, but not its values, at every layer."""

import numpy as np

from fastseq import Fresh, Layer, Memory, ScaledDotProductAttention, Sequences, checks
from fastseq.backends.contract import Array


class Positioned(Sequences):
    """Sequences with a position embedding for each step. The embeddings gather a gradient, as a memory does."""

    embeddings: Memory
    real: Array  # (N, T), on the host

    @classmethod
    def at(cls, real: Array, embeddings: Array, learned: bool) -> "Positioned":
        """`embeddings` is (N, T, D)."""
        seq = cls.masked(real)
        seq.real = real
        seq.embeddings = Memory(seq.pack(embeddings), Sequences(seq.lengths), needs_gradient=learned)
        return seq

    def add_gradient(self, dembeddings: Array) -> None:
        if self.embeddings.needs_gradient:
            self.embeddings.add_gradient(dembeddings)


def grid_sinusoids(real: Array, width: int) -> Array:
    """Return (N, H, W, width) for the mask `real` (N, H, W): sinusoids of each cell's row, and then of its column."""
    columns = np.arange(width // 2)
    frequencies = 10000.0 ** -(columns // 2 * 2 / (width // 2))
    halves = []
    for axis in 1, 2:
        counted = real.cumsum(axis=axis)
        shares = counted / (counted.max(axis=axis, keepdims=True) + 1e-6)
        distinct, which = np.unique(shares, return_inverse=True)  # about one for each row or column
        angles = np.outer(2 * np.pi * distinct, frequencies)
        halves.append(np.where(columns % 2, np.cos(angles), np.sin(angles))[which.reshape(real.shape)])
    return np.concatenate(halves, axis=3)


class PositionedAttention(Layer):
    """Attention of packed steps (R, D) to themselves or to a `memory`. Both have a `Positioned` for their seq."""

    def __init__(self, fresh: Fresh, n_heads: int, dropout: float) -> None:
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

    def _heads(self, rows: Array, seq: Sequences) -> Array:
        """Unpack (R, D) to (N, heads, T, D / heads)."""
        return seq.unpack(rows).reshape(*seq.shape, self.n_heads, rows.shape[1] // self.n_heads).transpose(0, 2, 1, 3)

    def _rows(self, heads: Array, seq: Sequences) -> Array:
        """Pack (N, heads, T, D / heads) to (R, D)."""
        return seq.pack(heads.transpose(0, 2, 1, 3).reshape(*seq.shape, self.n_heads * heads.shape[3]))

    def forward(self, x: Array, memory: Memory | None = None, *, seq: Positioned) -> Array:
        source = x if memory is None else memory.rows
        keys = seq if memory is None else memory.seq
        assert isinstance(keys, Positioned)
        positioned_x = x + seq.embeddings.rows
        positioned_source = positioned_x if memory is None else source + keys.embeddings.rows
        q = self._heads(self.q_proj.forward(positioned_x), seq)
        k = self._heads(self.k_proj.forward(positioned_source), keys)
        v = self._heads(self.v_proj.forward(source), keys)
        mixed = self.mixing.forward(q, k, v, keys.real[:, None, None] if keys.padded else None)
        out = self.out_proj.forward(self._rows(mixed, seq))
        self.save_for_backward((seq, keys, memory))
        return out

    def backward(self, dout: Array) -> Array:
        queries, keys, memory = self.saved_for_backward()
        dq, dk, dv = self.mixing.backward(self._heads(self.out_proj.backward(dout), queries))
        dpositioned_x = self.q_proj.backward(self._rows(dq, queries))
        dpositioned_source = self.k_proj.backward(self._rows(dk, keys))
        queries.add_gradient(dpositioned_x)
        keys.add_gradient(dpositioned_source)
        dsource = dpositioned_source + self.v_proj.backward(self._rows(dv, keys))
        if memory is None:
            return dpositioned_x + dsource
        memory.add_gradient(dsource)
        return dpositioned_x
