import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastseq.backends.compressed import as_bfloat16_pairs, from_bfloat16_pairs
from fastseq.backends.contract import Array, AttentionProblem, Saved
from fastseq.backends.devices import array_module
from fastseq.backends.reference.dropout_mask import dropout


class SavedAttention(NamedTuple):
    problem: AttentionProblem  # with one key head and one value head for each query head
    visible: Array  # (N, heads, Tq, Tk)
    weights: Array  # the same shape, before dropout


def sequence_blocks(p: AttentionProblem, pairs: Array) -> Iterator[Array]:
    """Yields a view of each sequence's part of pairs (Tq, Tk)."""
    query_offsets = [0, pairs.shape[0]] if p.query_offsets is None else p.query_offsets.tolist()
    key_offsets = [0, pairs.shape[1]] if p.key_offsets is None else p.key_offsets.tolist()
    for s in range(len(query_offsets) - 1):
        yield pairs[query_offsets[s] : query_offsets[s + 1], key_offsets[s] : key_offsets[s + 1]]


def key_deltas(block: Array) -> Array:
    """For the pairs (queries, keys) of one sequence: how many positions the key lies after the query."""
    xp = array_module(block)
    queries, keys = block.shape
    return xp.arange(keys) - (xp.arange(queries)[:, None] + keys - queries)


def visible_pairs(p: AttentionProblem) -> Array:
    """(N, heads, Tq, Tk): whether a query may attend to a key."""
    xp = array_module(p.q)
    Tq, Tk = p.q.shape[2], p.k.shape[2]
    visible = xp.zeros((Tq, Tk), bool)
    for block in sequence_blocks(p, visible):
        deltas = key_deltas(block)
        block[...] = deltas <= 0 if p.causal else True
        if p.window is not None:
            block &= abs(deltas) < p.window
    return xp.broadcast_to(visible if p.mask is None else visible & p.mask, (*p.q.shape[:3], Tk))


def distance_columns(p: AttentionProblem, bias: Array) -> Array:
    """(Tq, Tk): the column of a bias (heads, 2 L - 1) that each pair reads. Pairs across sequences get 0."""
    xp = array_module(p.q)
    columns = xp.zeros((p.q.shape[2], p.k.shape[2]), xp.int64)
    for block in sequence_blocks(p, columns):
        block[...] = bias.shape[1] // 2 + key_deltas(block)
    return columns


def for_each_query_head(x: Array, heads: int) -> Array:
    """(N, kv_heads, T, d) -> (N, heads, T, d)"""
    return x if x.shape[1] == heads else x.repeat(heads // x.shape[1], axis=1)


def summed_over_groups(dx: Array, kv_heads: int) -> Array:
    """The gradient of `for_each_query_head`: (N, heads, T, d) -> (N, kv_heads, T, d)"""
    N, heads, T, d = dx.shape
    return dx if heads == kv_heads else dx.reshape(N, kv_heads, heads // kv_heads, T, d).sum(axis=2)


def masked_matmul(weights: Array, visible: Array, x: Array) -> Array:
    """weights @ x, where a masked weight stays out of the sum even if x holds inf or NaN."""
    xp = array_module(x)
    if xp.isfinite(x).all():
        return weights @ x
    total = xp.zeros((*weights.shape[:3], x.shape[3]), x.dtype)
    for j in range(x.shape[2]):
        total += weights[..., j, None] * xp.where(visible[..., j, None], x[:, :, None, j], 0)
    return total


def drop(p: AttentionProblem, x: Array) -> Array:
    if p.dropout is None:
        return x
    return dropout(x.reshape(math.prod(x.shape[:3]), x.shape[3]), p.dropout).reshape(x.shape)


@np.errstate(invalid="ignore", over="ignore")  # masked pairs are computed, then discarded
def attention_forward(problem: AttentionProblem, out: Array) -> Saved:
    xp = array_module(out)
    heads = problem.q.shape[1]
    p = problem._replace(k=for_each_query_head(problem.k, heads), v=for_each_query_head(problem.v, heads))
    visible = visible_pairs(p)
    scores = p.scale * (p.q @ p.k.swapaxes(2, 3))
    if p.bias is not None:
        scores += p.bias
    if p.distance_bias is not None:
        scores += p.distance_bias[:, distance_columns(p, p.distance_bias)]
    scores = xp.where(visible, scores, -xp.inf)
    if scores.size:
        scores -= xp.maximum(scores.max(axis=3, keepdims=True), xp.finfo(scores.dtype).min)
    exps = xp.exp(scores)
    total = exps.sum(axis=3, keepdims=True)
    weights = xp.where(visible & (total != 0), exps / total, 0)
    out[...] = masked_matmul(drop(p, weights), visible, p.v)
    return SavedAttention(p, visible, weights)


@np.errstate(invalid="ignore", over="ignore")
def attention_backward(
    saved: Saved,
    dout: Array,
    dq: Array,
    dk: Array,
    dv: Array | None,
    dbias: Array | None = None,
    ddistance_bias: Array | None = None,
) -> None:
    p, visible, weights = saved
    xp = array_module(dout)
    dweights = drop(p, xp.where(visible, dout @ p.v.swapaxes(2, 3), 0))
    dscores = xp.where(visible, weights * (dweights - (weights * dweights).sum(axis=3, keepdims=True)), 0)
    dq[...] = p.scale * masked_matmul(dscores, visible, p.k)
    from_scores = p.scale * masked_matmul(dscores.swapaxes(2, 3), visible.swapaxes(2, 3), p.q)
    from_out = masked_matmul(drop(p, weights).swapaxes(2, 3), visible.swapaxes(2, 3), dout)
    dk[...] = summed_over_groups(from_scores + from_out if dv is None else from_scores, dk.shape[1])
    if dv is not None:
        dv[...] = summed_over_groups(from_out, dv.shape[1])
    if dbias is not None:
        dbias[...] = dscores
    if ddistance_bias is not None:
        by_distance = xp.zeros(ddistance_bias.shape[::-1], dout.dtype)  # (2 L - 1, heads)
        xp.add.at(by_distance, distance_columns(p, ddistance_bias), dscores.sum(axis=0).transpose(1, 2, 0))
        ddistance_bias[...] = by_distance.T


def attention_weights(saved: Saved) -> Array:
    return saved.weights.copy()


def store_in_cache(cache: Array, slots: Array, kv: Array) -> None:
    by_head = kv.reshape(len(kv), len(cache), kv.shape[1] // len(cache)).swapaxes(0, 1)
    cache[:, slots] = as_bfloat16_pairs(*np.split(by_head, 2, axis=2)) if cache.dtype.kind == "u" else by_head


def read_from_cache(cache: Array, slots: Array) -> Array:
    by_head = cache[:, slots]
    if cache.dtype.kind == "u":
        by_head = np.concatenate(from_bfloat16_pairs(by_head), axis=2)
    return by_head.swapaxes(0, 1).reshape(len(slots), len(by_head) * by_head.shape[2])


def cached_attention(
    q: Array, cache: Array, slots: Array, heads: int, scale: float, distance_bias: Array | None = None
) -> Array:
    xp = array_module(q)
    R, S = slots.shape
    d = q.shape[1] // heads
    kv = read_from_cache(cache, xp.maximum(slots, 0).ravel())
    k, v = kv.reshape(R, S, 2, len(cache) // 2, d).transpose(2, 0, 3, 1, 4)
    present = slots >= 0
    bias = None
    if distance_bias is not None:
        deltas = xp.arange(S) - (present.sum(axis=1, keepdims=True) - 1)  # (R, S); above 0 only where there is no key
        bias = distance_bias[:, distance_bias.shape[1] // 2 + xp.minimum(deltas, 0)].swapaxes(0, 1)[:, :, None]
    out = xp.empty((R, heads, 1, d), q.dtype)
    attention_forward(AttentionProblem(q.reshape(out.shape), k, v, scale, mask=present[:, None, None], bias=bias), out)
    return out.reshape(q.shape)
