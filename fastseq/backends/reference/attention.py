import math

import numpy as np

from fastseq.backends.contract import Array, AttentionProblem, Saved
from fastseq.backends.devices import array_module
from fastseq.backends.reference.noise import dropout


def visible_pairs(p: AttentionProblem) -> Array:
    """(N, heads, Tq, Tk): whether a query may attend to a key."""
    xp = array_module(p.q)
    Tq, Tk = p.q.shape[2], p.k.shape[2]
    query_offsets = [0, Tq] if p.query_offsets is None else p.query_offsets.tolist()
    key_offsets = [0, Tk] if p.key_offsets is None else p.key_offsets.tolist()
    visible = xp.zeros((Tq, Tk), bool)
    for s in range(len(query_offsets) - 1):
        block = visible[query_offsets[s] : query_offsets[s + 1], key_offsets[s] : key_offsets[s + 1]]
        block[...] = xp.tri(*block.shape, block.shape[1] - block.shape[0], bool) if p.causal else True
    return xp.broadcast_to(visible if p.mask is None else visible & p.mask, (*p.q.shape[:3], Tk))


def masked_product(weights: Array, visible: Array, x: Array) -> Array:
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
    p, xp = problem, array_module(out)
    visible = visible_pairs(p)
    scores = p.scale * (p.q @ p.k.swapaxes(2, 3))
    scores = xp.where(visible, scores if p.bias is None else scores + p.bias, -xp.inf)
    if scores.size:
        scores -= xp.maximum(scores.max(axis=3, keepdims=True), xp.finfo(scores.dtype).min)
    exps = xp.exp(scores)
    total = exps.sum(axis=3, keepdims=True)
    weights = xp.where(visible & (total != 0), exps / total, 0)
    out[...] = masked_product(drop(p, weights), visible, p.v)
    return p, visible, weights


@np.errstate(invalid="ignore", over="ignore")
def attention_backward(
    saved: Saved, dout: Array, dq: Array, dk: Array, dv: Array | None, dbias: Array | None = None
) -> None:
    p, visible, weights = saved
    xp = array_module(dout)
    dweights = drop(p, xp.where(visible, dout @ p.v.swapaxes(2, 3), 0))
    dscores = xp.where(visible, weights * (dweights - (weights * dweights).sum(axis=3, keepdims=True)), 0)
    dq[...] = p.scale * masked_product(dscores, visible, p.k)
    from_scores = p.scale * masked_product(dscores.swapaxes(2, 3), visible.swapaxes(2, 3), p.q)
    from_out = masked_product(drop(p, weights).swapaxes(2, 3), visible.swapaxes(2, 3), dout)
    dk[...] = from_scores + from_out if dv is None else from_scores
    if dv is not None:
        dv[...] = from_out
    if dbias is not None:
        dbias[...] = dscores


def attention_weights(saved: Saved) -> Array:
    return saved[2].copy()


def cached_attention(q: Array, table: Array, places: Array, heads: int, scale: float) -> Array:
    xp, (R, D), S = array_module(q), q.shape, places.shape[1]
    k, v = table[xp.maximum(places, 0)].reshape(R, S, 2, heads, D // heads).transpose(2, 0, 3, 1, 4)
    mask, out = (places >= 0)[:, None, None], xp.empty((R, heads, 1, D // heads), q.dtype)
    attention_forward(AttentionProblem(q.reshape(out.shape), k, v, scale, mask=mask), out)
    return out.reshape(R, D)
