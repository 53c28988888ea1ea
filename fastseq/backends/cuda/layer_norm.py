from typing import NamedTuple

from fastseq.backends.contract import Array, DropoutMask, Norm, Saved
from fastseq.backends.cuda.affine import column_sums
from fastseq.backends.cuda.arrays import dense, new
from fastseq.backends.cuda.launcher import launch


class SavedNorm(NamedTuple):
    has_branch: bool
    mask: DropoutMask | None
    gamma: Array
    centred: bool
    normal: Array  # (R, D), before gamma and beta
    scales: Array  # (R,)


def _dropped(x: Array | None, branch: Array, mask: DropoutMask | None) -> Array:
    out = new(*branch.shape)
    launch("add_dropped", out.size, out.shape[1], dense(x), dense(branch), mask, out)
    return out


def dropout(x: Array, mask: DropoutMask) -> Array:
    return _dropped(None, x, mask)


def add_dropped(x: Array, branch: Array, mask: DropoutMask | None) -> Array:
    return _dropped(x, branch, mask)


def add_norm_forward(
    x: Array, branch: Array | None, mask: DropoutMask | None, norm: Norm, for_backward: bool = True
) -> tuple[Array, Saved]:
    gamma = dense(norm.gamma)
    out = new(*x.shape)
    normal = new(*x.shape) if for_backward else out
    scales = new(len(x)) if for_backward else None
    inputs = dense(x), dense(branch), mask, gamma, dense(norm.beta), norm.epsilon, norm.centred
    launch("add_norm_forward", *x.shape, *inputs, normal, scales, out)
    saved = None if scales is None else SavedNorm(branch is not None, mask, gamma, norm.centred, normal, scales)
    return out, saved


def add_norm_backward(
    saved: Saved, dout: Array, dtotal: Array | None, dgamma: Array | None, dbeta: Array | None
) -> tuple[Array, Array | None]:
    dout = dense(dout)
    dx = new(*dout.shape)
    dbranch = new(*dout.shape) if saved.has_branch else None
    inputs = dout, dense(dtotal), saved.mask, saved.gamma, saved.centred, saved.normal, saved.scales
    launch("add_norm_backward", *dout.shape, *inputs, dx, dbranch)
    if dgamma is not None:
        column_sums(dout, saved.normal, dgamma)
    if dbeta is not None:
        column_sums(dout, None, dbeta)
    return dx, dbranch


def normed_again(saved: Saved, norm: Norm) -> Array:
    out = saved.normal * norm.gamma
    return out if norm.beta is None else out + norm.beta
