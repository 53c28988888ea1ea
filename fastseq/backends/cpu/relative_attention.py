"""One matmul per head scores every query against every distance. The attention kernel reads the scores by key."""

from fastseq.backends.contract import Array, AttentionProblem, Saved
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu.arrays import new, rows
from fastseq.backends.cpu.attention import attention_backward, attention_forward


def _two_views(problem: AttentionProblem) -> tuple[Array, Array]:
    """Returns two views of one new buffer: by distance as (heads, N Tq, Tk), and by key as (N, heads, Tq, Tk).

    The buffer's rows are one element longer than the second view's, so each row of that view starts one distance
    further back, with no copy. Such a row overlaps the buffer's next row only at future keys.
    """
    (N, heads, Tq, _), Tk = problem.q.shape, problem.k.shape[2]
    memory, first = new(heads, N, Tq * (Tk + 1)), max(Tq - 1, 0)
    memory[..., :first] = 0  # distances before the first key, which no key covers
    by_key = memory[..., first : first + Tq * Tk].reshape(heads, N, Tq, Tk).swapaxes(0, 1)
    return memory.reshape(heads, N * Tq, Tk + 1)[..., :Tk], by_key


def _by_head(problem: AttentionProblem, x: Array) -> Array:
    """(R, heads d) -> a view (heads, R, d)"""
    _, heads, _, d = problem.q.shape
    return x.reshape(len(x), heads, d).swapaxes(0, 1)


def relative_attention_forward(problem: AttentionProblem, probes: Array, r: Array, out: Array) -> Saved:
    by_distance, by_key = _two_views(problem)
    probes, r = _by_head(problem, rows(probes)), _by_head(problem, rows(r))
    for head, scores in enumerate(by_distance):
        kernels.matmul(probes[head], r[head].T, scores, alpha=problem.scale)
    return attention_forward(problem._replace(bias=by_key), out), problem, probes, r


def relative_attention_backward(saved: Saved, dout: Array, dq: Array, dk: Array, dv: Array) -> tuple[Array, Array]:
    attended, problem, probes, r = saved
    by_distance, by_key = _two_views(problem)
    attention_backward(attended, dout, dq, dk, dv, by_key)
    dprobes, dr = (new(x.shape[1], x.shape[0] * x.shape[2]) for x in (probes, r))
    for head, dscores in enumerate(by_distance):
        kernels.matmul(dscores, r[head], _by_head(problem, dprobes)[head], alpha=problem.scale)
        kernels.matmul(dscores.T, probes[head], _by_head(problem, dr)[head], alpha=problem.scale)
    return dprobes, dr
