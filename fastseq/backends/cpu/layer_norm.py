from typing import NamedTuple

import numpy as np

from fastseq.backends.contract import Array, DropoutMask, Norm, Saved
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu.arrays import dense, is_dense, new, overwriting, rows


class AddNorm(NamedTuple):
    """Mirrors fs_add_norm in fastseq.h."""

    dropout: DropoutMask | None
    gamma: Array | None = None
    beta: Array | None = None
    epsilon: float = 0.0
    centred: bool = True
    normal: Array | None = None
    scales: Array | None = None


def add_dropped(x: Array, branch: Array, mask: DropoutMask | None) -> Array:
    total = new(*x.shape)
    kernels.add_norm_forward(AddNorm(mask), rows(x), rows(branch), total, None)
    return total


def add_norm_forward(
    x: Array, branch: Array | None, mask: DropoutMask | None, norm: Norm, for_backward: bool = True
) -> tuple[Array, Saved]:
    beta = None if norm.beta is None else dense(norm.beta)
    normal = new(*x.shape) if for_backward else None
    scales = new(len(x)) if for_backward else None
    problem = AddNorm(mask, dense(norm.gamma), beta, norm.epsilon, norm.centred, normal, scales)
    out = new(*x.shape)
    kernels.add_norm_forward(problem, rows(x), branch if branch is None else rows(branch), None, out)
    return out, (problem, branch is not None) if for_backward else None


def add_norm_backward(
    saved: Saved, dout: Array, dtotal: Array | None, dgamma: Array | None, dbeta: Array | None
) -> tuple[Array, Array | None]:
    problem, has_branch = saved
    dx = new(*dout.shape)
    dbranch = new(*dout.shape) if has_branch else None
    dtotal = dtotal if dtotal is None else rows(dtotal)
    with overwriting(dgamma, is_dense) as dgamma, overwriting(dbeta, is_dense) as dbeta:
        kernels.add_norm_backward(problem, rows(dout), dtotal, dx, dbranch, dgamma, dbeta)
    return dx, dbranch


def normed_again(saved: Saved, norm: Norm) -> Array:
    problem, _ = saved
    out = np.multiply(problem.normal, norm.gamma, out=new(*problem.normal.shape))
    return out if norm.beta is None else np.add(out, norm.beta, out=out)
