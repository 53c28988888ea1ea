"""Only h Wh has to wait for the step before. Every other product covers all the steps at once."""

from collections.abc import Sequence

from fastseq.backends.contract import Array, Cell, Saved
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu.affine import affine_backward, affine_forward, weight_gradients
from fastseq.backends.cpu.arrays import copied, dense, is_matrix, matrix, new, overwriting


def recurrent_forward(
    cell: Cell, xs: Array, Wx: Array, Wh: Array, b: Array, state: Sequence[Array]
) -> tuple[Array, Sequence[Array], Saved]:
    (N, T, D), H = xs.shape, len(Wh)
    x, Wh, h0 = xs.reshape(N * T, D), matrix(Wh), dense(state[0])
    gates = affine_forward(x, Wx, b).reshape(N, T, len(b))
    hs, memory = new(N, T, H), None
    if cell == "lstm":
        memory = new(N, T + 1, H)
        memory[:, 0] = state[1]
    kernels.recurrence_forward(cell, Wh, gates, memory, h0, hs)

    hs_before = new(N, T, H)  # a copy, since the caller may edit hs
    hs_before[:, :1], hs_before[:, 1:] = h0[:, None], hs[:, :-1]
    last = [copied(hs[:, -1] if T else h0)]
    if memory is not None:
        last.append(copied(memory[:, -1]))
    return hs, last, (cell, x, Wx, Wh, gates, memory, hs_before)


def recurrent_backward(saved: Saved, dhs: Array, dWx: Array, dWh: Array, db: Array) -> tuple[Array, Array]:
    cell, x, Wx, Wh, gates, memory, hs_before = saved
    N, T, H = dhs.shape
    dgates, dh0 = new(*gates.shape), new(N, H)
    kernels.recurrence_backward(cell, Wh, gates, memory, dense(dhs), dgates, dh0)

    dgates = dgates.reshape(N * T, len(db))
    dx = affine_backward(x, Wx, dgates, dWx, db)
    with overwriting(dWh, is_matrix) as dWh:
        weight_gradients(hs_before.reshape(N * T, H), dgates, dWh, None)
    return dx.reshape(N, T, x.shape[1]), dh0
