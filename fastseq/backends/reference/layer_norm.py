from typing import NamedTuple

from fastseq.backends.contract import Array, DropoutDraw, Norm, Saved
from fastseq.backends.devices import array_module
from fastseq.backends.reference.noise import dropout


class Normalised(NamedTuple):
    normal: Array  # (R, D), before gamma and beta
    scales: Array  # (R, 1)
    norm: Norm
    has_branch: bool
    draw: DropoutDraw | None


def _dropped(x: Array, draw: DropoutDraw | None) -> Array:
    return x.copy() if draw is None else dropout(x, draw)


def add_dropped(x: Array, branch: Array, draw: DropoutDraw | None) -> Array:
    return x + _dropped(branch, draw)


def add_norm_forward(
    x: Array,
    branch: Array | None,
    draw: DropoutDraw | None,
    norm: Norm,
    want_total: bool = False,
    for_backward: bool = True,
) -> tuple[Array, Array | None, Saved]:
    total = x if branch is None else add_dropped(x, branch, draw)
    deviation = total
    if norm.centred:
        deviation = total - total[:, :1]  # a large offset then costs no digits, and a constant row gives zeros
        deviation -= deviation.mean(axis=1, keepdims=True)
    scales = 1 / array_module(x).sqrt((deviation * deviation).mean(axis=1, keepdims=True) + norm.epsilon)
    normal = deviation * scales
    out = normal * norm.gamma
    if norm.beta is not None:
        out += norm.beta
    saved = Normalised(normal, scales, norm, branch is not None, draw) if for_backward else None
    return out, total if want_total else None, saved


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
    return dx, _dropped(dx, saved.draw) if saved.has_branch else None


def normed_again(saved: Saved, norm: Norm) -> Array:
    out = saved.normal * norm.gamma
    return out if norm.beta is None else out + norm.beta
