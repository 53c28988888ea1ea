from contextlib import nullcontext

import numpy as np

from fastseq.backends import reference
from fastseq.backends.contract import Array, AttentionProblem, Saved
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu.arrays import new, overwriting, rows


def attention_forward(problem: AttentionProblem, out: Array) -> Saved:
    p = problem
    if p.distance_bias is not None or p.k.shape[1] != p.q.shape[1]:
        return reference.attention_forward(p, out)
    p = p._replace(
        q=rows(p.q),
        k=rows(p.k),
        v=rows(p.v),
        bias=None if p.bias is None else rows(p.bias),
        query_offsets=np.array([0, p.q.shape[2]] if p.query_offsets is None else p.query_offsets, np.int64),
        key_offsets=np.array([0, p.k.shape[2]] if p.key_offsets is None else p.key_offsets, np.int64),
    )
    keys = p.k.shape[2] if problem.key_offsets is None else int(np.diff(problem.key_offsets).max(initial=0))
    room = max(out.shape[3], keys if keys <= kernels.KEY_TILE else 0)  # for the output, or a short sequence's weights
    stats = new(*out.shape[:3], room + kernels.ATTENTION_STATS)
    with overwriting(out) as out:
        kernels.attention_forward(p, stats, out)
    return p, stats


def attention_backward(
    saved: Saved,
    dout: Array,
    dq: Array,
    dk: Array,
    dv: Array | None,
    dbias: Array | None = None,
    ddistance_bias: Array | None = None,
) -> None:
    if hasattr(saved, "weights"):
        reference.attention_backward(saved, dout, dq, dk, dv, dbias, ddistance_bias)
        return
    problem, stats = saved
    value_target, bias_target = (nullcontext() if x is None else overwriting(x) for x in (dv, dbias))
    with overwriting(dq) as dq, overwriting(dk) as dk, value_target as dv, bias_target as dbias:
        if dbias is not None:
            dbias.fill(0)  # masked tiles are never visited
        kernels.attention_backward(problem, stats, rows(dout), dq, dk, dk if dv is None else dv, dbias)


def attention_weights(saved: Saved) -> Array:
    if hasattr(saved, "weights"):
        return reference.attention_weights(saved)
    problem, stats = saved
    weights = new(*problem.q.shape[:3], problem.k.shape[2])
    weights.fill(0)
    kernels.attention_weights(problem, stats, weights)
    return weights


def cached_attention(
    q: Array, table: Array, places: Array, heads: int, scale: float, distance_bias: Array | None = None
) -> Array:
    if distance_bias is not None or table.shape[1] != 2 * q.shape[1]:
        return reference.cached_attention(q, table, places, heads, scale, distance_bias)
    out = new(*q.shape)
    kernels.attend_to_cache(rows(q), rows(table), np.ascontiguousarray(places), heads, scale, out)
    return out
