from typing import NamedTuple

from fastseq.backends.contract import Array, DropoutMask, Norm, Saved
from fastseq.backends.devices import array_module
from fastseq.backends.reference.dropout_mask import dropout


class SavedNorm(NamedTuple):
    normal: Array  # (R, D), before gamma and beta
    scales: Array  # (R, 1)
    norm: Norm
    has_branch: bool
    mask: DropoutMask | None


def _dropped(x: Array, mask: DropoutMask | None) -> Array:
    return x.copy() if mask is None else dropout(x, mask)


def add_dropped(x: Array, branch: Array, mask: DropoutMask | None) -> Array:
    return x + _dropped(branch, mask)


def add_norm_forward(
    x: Array, branch: Array | None, mask: DropoutMask | None, norm: Norm, for_backward: bool = True
) -> tuple[Array, Saved]:
    total = x if branch is None else add_dropped(x, branch, mask)
    deviation = total
    if norm.centred:
        deviation = total - total[:, :1]  # a large offset then costs no precision, and a constant row gives zeros
        deviation -= deviation.mean(axis=1, keepdims=True)
    scales = 1 / array_module(x).sqrt((deviation * deviation).mean(axis=1, keepdims=True) + norm.epsilon)
    normal = deviation * scales
    out = normal * norm.gamma
    if norm.beta is not None:
        out += norm.beta
    saved = SavedNorm(normal, scales, norm, branch is not None, mask) if for_backward else None
    return out, saved


def add_norm_backward(
    saved: Saved, dout: Array, dtotal: Array | None, dgamma: Array | None, dbeta: Array | None
) -> tuple[Array, Array | None]:
    normal = saved.normal
    if dgamma is not None:
        dgamma[...] = (dout * normal).sum(axis=0)
    if dbeta is not None:
        dbeta[...] = dout.sum(axis=0)
    dnormal = dout * saved.norm.gamma
    through_mean = dnormal.mean(axis=1, keepdims=True) if saved.norm.centred else 0
    through_scale = normal * (dnormal * normal).mean(axis=1, keepdims=True)
    dx = saved.scales * (dnormal - through_mean - through_scale)
    if dtotal is not None:
        dx += dtotal
    return dx, _dropped(dx, saved.mask) if saved.has_branch else None


def normed_again(saved: Saved, norm: Norm) -> Array:
    out = saved.normal * norm.gamma
    return out if norm.beta is None else out + norm.beta
