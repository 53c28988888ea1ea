from typing import NamedTuple

import numpy as np

from fastseq.backends.contract import Array, DropoutDraw, Norm, Saved
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu.arrays import dense, is_dense, new, overwriting_if_given, rows


class AddNorm(NamedTuple):
    """fs_add_norm, of fastseq.h"""

    dropout: DropoutDraw | None
    gamma: Array | None = None
    beta: Array | None = None
    epsilon: float = 0.0
    centred: bool = True
    normal: Array | None = None
    scales: Array | None = None


class Normalised(NamedTuple):
    problem: AddNorm
    has_branch: bool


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
    beta = None if norm.beta is None else dense(norm.beta)
    normal = new(*x.shape) if for_backward else None
    scales = new(len(x)) if for_backward else None
    problem = AddNorm(draw, dense(norm.gamma), beta, norm.epsilon, norm.centred, normal, scales)
    out = new(*x.shape)
    total = new(*x.shape) if want_total else None
    kernels.add_norm_forward(problem, rows(x), branch if branch is None else rows(branch), total, out)
    return out, total, Normalised(problem, branch is not None) if for_backward else None


def add_norm_backward(
    saved: Saved, dout: Array, dtotal: Array | None, dgamma: Array | None, dbeta: Array | None
) -> tuple[Array, Array | None]:
    dx = new(*dout.shape)
    dbranch = new(*dout.shape) if saved.has_branch else None
    dtotal = dtotal if dtotal is None else rows(dtotal)
    with overwriting_if_given(dgamma, is_dense) as dgamma, overwriting_if_given(dbeta, is_dense) as dbeta:
        kernels.add_norm_backward(saved.problem, rows(dout), dtotal, dx, dbranch, dgamma, dbeta)
    return dx, dbranch


def normed_again(saved: Saved, norm: Norm) -> Array:
    normal = saved.problem.normal
    out = np.multiply(normal, norm.gamma, out=new(*normal.shape))
    return out if norm.beta is None else np.add(out, norm.beta, out=out)
