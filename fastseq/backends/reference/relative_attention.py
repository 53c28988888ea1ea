from fastseq.backends.contract import Array, AttentionProblem, Saved
from fastseq.backends.devices import array_module
from fastseq.backends.reference.attention import attention_backward, attention_forward


def _relative_shift(x: Array, direction: int) -> Array:
    """Rolls row i of each (Tq, Tk) left by Tq - 1 - i, or back. Entries that wrap around land on future keys."""
    xp, (Tq, Tk) = array_module(x), x.shape[2:]
    queries = xp.arange(Tq)[:, None]
    return x[:, :, queries, (xp.arange(Tk) + direction * (Tq - 1 - queries)) % max(Tk, 1)]


def relative_bias(problem: AttentionProblem, probes: Array, r: Array) -> tuple[Array, Saved]:
    N, heads, Tq, d = problem.q.shape
    probes, r = probes.reshape(N, Tq, heads, d).swapaxes(1, 2), r.reshape(len(r), heads, d).swapaxes(0, 1)
    return _relative_shift(problem.scale * (probes @ r.swapaxes(1, 2)), 1), (problem.scale, probes, r)


def relative_bias_backward(saved: Saved, dbias: Array) -> tuple[Array, Array]:
    scale, probes, r = saved
    (N, heads, Tq, d), Tk = probes.shape, r.shape[1]
    dscores = scale * _relative_shift(dbias, -1)
    dprobes, dr = dscores @ r, (dscores.swapaxes(2, 3) @ probes).sum(axis=0)
    return dprobes.swapaxes(1, 2).reshape(N * Tq, heads * d), dr.swapaxes(0, 1).reshape(Tk, heads * d)


def relative_attention_forward(problem: AttentionProblem, probes: Array, r: Array, out: Array) -> Saved:
    bias, saved = relative_bias(problem, probes, r)
    return attention_forward(problem._replace(bias=bias), out), saved


def relative_attention_backward(saved: Saved, dout: Array, dq: Array, dk: Array, dv: Array) -> tuple[Array, Array]:
    dbias = array_module(dout).empty((*dq.shape[:3], dk.shape[2]), dout.dtype)
    attention_backward(saved[0], dout, dq, dk, dv, dbias)
    return relative_bias_backward(saved[1], dbias)
