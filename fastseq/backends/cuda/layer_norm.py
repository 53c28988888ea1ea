from fastseq.backends.contract import Array, DropoutDraw, Norm, Saved
from fastseq.backends.cuda.affine import column_sums
from fastseq.backends.cuda.arrays import dense, new
from fastseq.backends.cuda.launcher import launch


def _dropped(x: Array | None, branch: Array, draw: DropoutDraw | None) -> Array:
    out = new(*branch.shape)
    launch("add_dropped", out.size, out.shape[1], dense(x), dense(branch), draw, out)
    return out


def dropout(x: Array, draw: DropoutDraw) -> Array:
    return _dropped(None, x, draw)


def add_dropped(x: Array, branch: Array, draw: DropoutDraw | None) -> Array:
    return _dropped(x, branch, draw)


def add_norm_forward(
    x: Array,
    branch: Array | None,
    draw: DropoutDraw | None,
    norm: Norm,
    want_total: bool = False,
    for_backward: bool = True,
) -> tuple[Array, Array | None, Saved]:
    gamma, total, normal, scales = dense(norm.gamma), new(*x.shape) if want_total else None, new(*x.shape), new(len(x))
    inputs, out = (dense(x), dense(branch), draw, gamma, dense(norm.beta), norm.epsilon), new(*x.shape)
    launch("add_norm_forward", *x.shape, *inputs, total, normal, scales, out)
    return out, total, (branch is not None, draw, gamma, normal, scales)


def add_norm_backward(
    saved: Saved, dout: Array, dtotal: Array | None, dgamma: Array | None, dbeta: Array | None
) -> tuple[Array, Array | None]:
    (has_branch, draw, gamma, normal, scales), dout = saved, dense(dout)
    dx, dbranch = new(*dout.shape), new(*dout.shape) if has_branch else None
    launch("add_norm_backward", *dout.shape, dout, dense(dtotal), draw, gamma, normal, scales, dx, dbranch)
    column_sums(dout, normal, dgamma)
    column_sums(dout, None, dbeta)
    return dx, dbranch
