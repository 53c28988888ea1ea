"""Batched matmuls around a masked softmax, one block of queries at a time. attention.cu describes the layout."""

from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np

from fastseq.backends.contract import Array, AttentionProblem, Saved
from fastseq.backends.cuda.arrays import changing, dense, dense_ids, new
from fastseq.backends.cuda.launcher import launch
from fastseq.backends.reference.attention import for_each_query_head
from fastseq.backends.reference.relative_attention import relative_bias, relative_bias_backward

BLOCK_SCORES = 32 << 20  # weights that fit in one block are kept for backward; otherwise they are recomputed
NO_WINDOW = np.iinfo(np.int64).max
KEYS_PER_PART = 32  # as in kernels/cached_attention.cu


class Side:
    """Describes how the queries, or the keys, are split into sequences."""

    def __init__(self, x: Array, offsets: Array | None) -> None:
        N, heads, T, _ = x.shape
        sequences = 1 if offsets is None else len(offsets) - 1
        self.matrices, self.shape = N * heads * sequences, (heads, sequences)
        self.longest = T if offsets is None else int(np.diff(offsets).max(initial=0))
        self.offsets = None if offsets is None else cupy.asarray(offsets)

    def pack(self, x: Array) -> tuple[Array, Array]:
        """Returns the padded matrices, and which of their rows held an inf or a NaN."""
        packed, nonfinite = new(self.matrices, self.longest, x.shape[3]), new(self.matrices * self.longest)
        launch("pack_heads", len(nonfinite), x.shape[3], *self.shape, self.offsets, self.longest, x, packed, nonfinite)
        return packed, nonfinite

    def unpack(self, packed: Array, out: Array) -> None:
        """If `out` has fewer heads, each of them gets the sum of its group."""
        heads, sequences = self.shape
        N, out_heads, _, _ = out.shape
        if out_heads != heads:
            packed = dense(packed.reshape(N, out_heads, heads // out_heads, sequences, *packed.shape[1:]).sum(axis=2))
        with changing(out, out.dtype == np.float32) as x:
            launch("unpack_heads", packed.size, x.shape[3], out_heads, sequences, self.offsets, self.longest, packed, x)


def _matmul(a: Array, b: Array) -> Array:
    if a.size and b.size:
        return cupy.ascontiguousarray(cupy.matmul(a, b))
    return cupy.zeros((*a.shape[:2], b.shape[2]), np.float32)


def _joined(blocks: list[Array]) -> Array:
    return blocks[0] if len(blocks) == 1 else cupy.ascontiguousarray(cupy.concatenate(blocks, axis=1))


def _distances(bias: Array | None) -> tuple[Array | None, int]:
    """Returns a distance bias as the kernels take it: the array and its number of columns."""
    return dense(bias), 0 if bias is None else bias.shape[1]


class SavedAttention:
    def __init__(self, problem: AttentionProblem) -> None:
        heads = problem.q.shape[1]
        p = problem._replace(k=for_each_query_head(problem.k, heads), v=for_each_query_head(problem.v, heads))
        self.problem = problem
        self.queries, self.keys = Side(p.q, p.query_offsets), Side(p.k, p.key_offsets)
        packed = self.queries.pack(p.q), self.keys.pack(p.k), self.keys.pack(p.v)
        (self.q, self.k, self.v), self.nonfinite = zip(*packed, strict=True)
        height = max(BLOCK_SCORES // max(self.keys.matrices * self.keys.longest, 1), 1)
        self.blocks = [slice(first, first + height) for first in range(0, max(self.queries.longest, 1), height)]
        self._kept: list[tuple[slice, Array, Array]] = []
        self._kept = list(self.weights()) if len(self.blocks) == 1 else []

    def block_args(self, block: slice, scores: Array) -> tuple[Any, ...]:
        """Returns the arguments for the kernels' BLOCK macro."""
        p, (matrices, height, width) = self.problem, scores.shape
        extent = height, block.start, self.queries.longest, p.q.shape[2], self.queries.offsets, self.keys.offsets
        window = min(p.window or NO_WINDOW, NO_WINDOW)
        return matrices * height, width, *self.queries.shape, *extent, p.causal, window, p.mask, p.dropout, p.scale

    def weights(self, exported: Array | None = None) -> Iterator[tuple[slice, Array, Array]]:
        """Yields each block's slice of the queries, and its attention weights before and after dropout."""
        if self._kept and exported is None:
            yield from self._kept
            return
        for block in self.blocks:
            x = _matmul(self.q[:, block], self.k.swapaxes(1, 2))
            dropped = None if self.problem.dropout is None else new(*x.shape)
            biases = self.problem.bias, *_distances(self.problem.distance_bias)
            launch("attention_softmax", *self.block_args(block, x), *biases, *self.nonfinite, x, dropped, exported)
            yield block, x, x if dropped is None else dropped


def attention_forward(problem: AttentionProblem, out: Array) -> Saved:
    a = SavedAttention(problem)
    a.queries.unpack(_joined([_matmul(dropped, a.v) for *_, dropped in a.weights()]), out)
    return a


def attention_backward(
    saved: Saved,
    dout: Array,
    dq: Array,
    dk: Array,
    dv: Array | None,
    dbias: Array | None = None,
    ddistance_bias: Array | None = None,
) -> None:
    a, (dout, nonfinite), dqs = saved, saved.queries.pack(dout), []
    by_pair = None if dbias is None else cupy.zeros(dbias.shape, np.float32)
    by_distance = None if ddistance_bias is None else cupy.zeros(ddistance_bias.shape, np.float32)
    totals: list[Array] = []
    for block, weights, dropped in a.weights():
        d = _matmul(dout[:, block], a.v.swapaxes(1, 2))
        dscores = None if by_distance is None else new(*d.shape)
        launch("attention_softmax_backward", *a.block_args(block, d), nonfinite, weights, d, dscores, by_pair)
        if by_distance is not None:
            launch(
                "add_by_distance", by_distance.size, by_distance.shape[1], *a.block_args(block, d), dscores, by_distance
            )
        dqs.append(_matmul(d, a.k))
        parts = [_matmul(d.swapaxes(1, 2), a.q[:, block]), _matmul(dropped.swapaxes(1, 2), dout[:, block])]
        totals = [total + part for total, part in zip(totals, parts, strict=True)] if totals else parts
    a.queries.unpack(_joined(dqs), dq)
    a.keys.unpack(totals[0] + totals[1] if dv is None else totals[0], dk)
    if dv is not None:
        a.keys.unpack(totals[1], dv)
    if dbias is not None:
        dbias[...] = by_pair
    if ddistance_bias is not None:
        ddistance_bias[...] = by_distance


def attention_weights(saved: Saved) -> Array:
    weights = cupy.zeros((*saved.problem.q.shape[:3], saved.problem.k.shape[2]), np.float32)
    for _ in saved.weights(weights):
        pass
    return weights


def cached_attention(
    q: Array, cache: Array, slots: Array, heads: int, scale: float, distance_bias: Array | None = None
) -> Array:
    R, S = slots.shape
    d = q.shape[1] // heads
    kv_heads = len(cache) // 2
    parts = -(-S // KEYS_PER_PART)
    stats = new(R * heads * parts, 2)
    sums = new(R * heads * parts, d)
    sizes = heads, kv_heads, parts, S, cache.shape[1]
    inputs = dense(q), dense(cache), dense_ids(slots), *_distances(distance_bias)
    launch("attend_to_part", *sums.shape, *sizes, scale, *inputs, stats, sums)
    out = new(*q.shape)
    launch("merge_parts", R * heads, d, parts, stats, sums, out)
    return out


def relative_attention_forward(problem: AttentionProblem, probes: Array, r: Array, out: Array) -> Saved:
    bias, saved = relative_bias(problem, probes, r)
    return attention_forward(problem._replace(bias=bias), out), saved


def relative_attention_backward(saved: Saved, dout: Array, dq: Array, dk: Array, dv: Array) -> tuple[Array, Array]:
    dbias = new(*dq.shape[:3], dk.shape[2])
    attention_backward(saved[0], dout, dq, dk, dv, dbias)
    return relative_bias_backward(saved[1], dbias)
