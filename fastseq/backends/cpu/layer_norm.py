from typing import NamedTuple

from fastseq.backends import reference
from fastseq.backends.contract import Array, DropoutDraw, Norm, Saved
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu.arrays import dense, is_dense, new, overwriting, rows


class AddNorm(NamedTuple):
    """fs_add_norm, of fastseq.h"""

    dropout: DropoutDraw | None
    gamma: Array | None = None
    beta: Array | None = None
    epsilon: float = 0.0
    normal: Array | None = None
    scales: Array | None = None


def add_dropped(x: Array, branch: Array, draw: DropoutDraw | None) -> Array:
    total = new(*x.shape)
    kernels.add_norm_forward(AddNorm(draw), rows(x), rows(branch), total, None)
    return total


def add_norm_forward(
    x: Array,
    branch: Array | None,
    draw: DropoutDraw | None,
    norm: Norm,
    want_total: bool = False,
    for_backward: bool = True,
) -> tuple[Array, Array | None, Saved]:
    if norm.beta is None or not norm.centred:
        return reference.add_norm_forward(x, branch, draw, norm, want_total, for_backward)
    problem = AddNorm(draw, dense(norm.gamma), dense(norm.beta), norm.epsilon, new(*x.shape), new(len(x)))
    out, total = new(*x.shape), new(*x.shape) if want_total else None
    kernels.add_norm_forward(problem, rows(x), branch if branch is None else rows(branch), total, out)
    return out, total, (problem, branch is not None) if for_backward else None


def add_norm_backward(
    saved: Saved, dout: Array, dtotal: Array | None, dgamma: Array | None, dbeta: Array | None
) -> tuple[Array, Array | None]:
    if hasattr(saved, "normal"):
        return reference.add_norm_backward(saved, dout, dtotal, dgamma, dbeta)
    dgamma = new(dout.shape[1]) if dgamma is None else dgamma
    dbeta = new(dout.shape[1]) if dbeta is None else dbeta
    problem, has_branch = saved
    dx, dbranch = new(*dout.shape), new(*dout.shape) if has_branch else None
    dtotal = dtotal if dtotal is None else rows(dtotal)
    with overwriting(dgamma, is_dense) as dgamma, overwriting(dbeta, is_dense) as dbeta:
        kernels.add_norm_backward(problem, rows(dout), dtotal, dx, dbranch, dgamma, dbeta)
    return dx, dbranch
