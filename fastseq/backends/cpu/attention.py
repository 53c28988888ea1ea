import numpy as np

from fastseq.backends.contract import Array, AttentionProblem, Saved
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu.arrays import new, overwriting, rows


def attention_forward(problem: AttentionProblem, out: Array) -> Saved:
    p = problem
    p = p._replace(
        q=rows(p.q),
        k=rows(p.k),
        v=rows(p.v),
        bias=None if p.bias is None else rows(p.bias),
        distance_bias=None if p.distance_bias is None else rows(p.distance_bias),
        query_offsets=np.array([0, p.q.shape[2]] if p.query_offsets is None else p.query_offsets, np.int64),
        key_offsets=np.array([0, p.k.shape[2]] if p.key_offsets is None else p.key_offsets, np.int64),
    )
    keys = p.k.shape[2] if problem.key_offsets is None else int(np.diff(problem.key_offsets).max(initial=0))
    room = max(out.shape[3], keys if keys <= kernels.KEY_TILE else 0)  # for the output, or a short sequence's weights
    stats = new(*out.shape[:3], room + kernels.ATTENTION_STATS)
    with overwriting(out) as out:
        kernels.attention_forward(p, stats, out)
    return p, stats  # the problem in the layout that the kernels need, and fs_attention's `saved`


def attention_backward(
    saved: Saved,
    dout: Array,
    dq: Array,
    dk: Array,
    dv: Array | None,
    dbias: Array | None = None,
    ddistance_bias: Array | None = None,
) -> None:
    problem, stats = saved
    with (
        overwriting(dq) as dq,
        overwriting(dk) as dk,
        overwriting(dv) as dv,
        overwriting(dbias) as dbias,
        overwriting(ddistance_bias) as ddistance_bias,
    ):
        if dbias is not None:
            dbias.fill(0)  # masked tiles are never visited
        if ddistance_bias is not None:
            ddistance_bias.fill(0)
        dv = dk if dv is None else dv
        kernels.attention_backward(problem, stats, rows(dout), dq, dk, dv, dbias, ddistance_bias)


def attention_weights(saved: Saved) -> Array:
    problem, stats = saved
    weights = new(*problem.q.shape[:3], problem.k.shape[2])
    weights.fill(0)
    kernels.attention_weights(problem, stats, weights)
    return weights


def store_in_cache(cache: Array, slots: Array, kv: Array) -> None:
    kernels.store_in_cache(cache, np.ascontiguousarray(slots), rows(kv))


def read_from_cache(cache: Array, slots: Array) -> Array:
    heads, _, words = cache.shape
    width = 2 * words if cache.dtype.kind == "u" else words
    kv = new(len(slots), heads * width)
    kernels.read_from_cache(cache, np.ascontiguousarray(slots), kv)
    return kv


def cached_attention(
    q: Array, cache: Array, slots: Array, heads: int, scale: float, distance_bias: Array | None = None
) -> Array:
    distance_bias = None if distance_bias is None else rows(distance_bias)
    out = new(*q.shape)
    kernels.attend_to_cache(rows(q), cache, np.ascontiguousarray(slots), heads, scale, distance_bias, out)
    return out
