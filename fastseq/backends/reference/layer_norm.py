from fastseq.backends.contract import Array, DropoutDraw, Norm, Saved
from fastseq.backends.devices import array_module
from fastseq.backends.reference.noise import dropout


def _dropped(x: Array, draw: DropoutDraw | None) -> Array:
    return x.copy() if draw is None else dropout(x, draw)


def add_dropped(x: Array, branch: Array, draw: DropoutDraw | None) -> Array:
    return x + _dropped(branch, draw)


def add_norm_forward(
    x: Array, branch: Array | None, draw: DropoutDraw | None, norm: Norm, want_total: bool = False
) -> tuple[Array, Array | None, Saved]:
    total = x if branch is None else add_dropped(x, branch, draw)
    centred = total - total[:, :1]  # a large offset then costs no digits, and a constant row gives zeros
    centred -= centred.mean(axis=1, keepdims=True)
    scales = 1 / array_module(x).sqrt((centred * centred).mean(axis=1, keepdims=True) + norm.epsilon)
    normal = centred * scales
    saved = normal, scales, norm.gamma, branch is not None, draw
    return normal * norm.gamma + norm.beta, total if want_total else None, saved


def add_norm_backward(
    saved: Saved, dout: Array, dtotal: Array | None, dgamma: Array, dbeta: Array
) -> tuple[Array, Array | None]:
    normal, scales, gamma, has_branch, draw = saved
    dgamma[...], dbeta[...] = (dout * normal).sum(axis=0), dout.sum(axis=0)
    d = dout * gamma
    dx = scales * (d - d.mean(axis=1, keepdims=True) - normal * (d * normal).mean(axis=1, keepdims=True))
    if dtotal is not None:
        dx += dtotal
    return dx, _dropped(dx, draw) if has_branch else None
