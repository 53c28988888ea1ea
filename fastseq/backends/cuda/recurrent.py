"""One matmul covers all the inputs, then each step runs a matmul and a kernel. recurrent.cu has the layouts."""

from collections.abc import Sequence

import cupy
import numpy as np

from fastseq.backends.contract import Array, Cell, Saved
from fastseq.backends.cuda.affine import affine_backward, affine_forward, dot
from fastseq.backends.cuda.arrays import dense, new
from fastseq.backends.cuda.launcher import launch


def _rows(x: Array) -> Array:
    return x.reshape(x.shape[0] * x.shape[1], x.shape[2])


def recurrent_forward(
    cell: Cell,
    xs: Array,
    Wx: Array,
    Wh: Array,
    b: Array | None,
    state: Sequence[Array | None],
    lengths: Array | None = None,
) -> tuple[Array, Sequence[Array], Saved]:
    (N, T, _), H = xs.shape, len(Wh)
    if lengths is not None:
        xs = cupy.where((cupy.arange(T) < lengths[:, None])[:, :, None], xs, np.float32(0))
    x = _rows(dense(xs.swapaxes(0, 1)))
    gates, hs, states = affine_forward(x, Wx, b), new(N, T, H), [new(T + 1, N, H) for _ in state]
    for steps, first in zip(states, state, strict=True):
        steps[0] = 0 if first is None else first
    h, reset_h = states[0], new(T, N, H) if cell == "gru" else None
    parts = [dense(Wh)] if reset_h is None else [dense(Wh[:, : 2 * H]), dense(Wh[:, 2 * H :])]
    from_h = [new(N, part.shape[1]) for part in parts]
    for t in range(T):
        step = N * H, H, T, t, lengths, gates
        dot(h[t], parts[0], from_h[0])
        if reset_h is None:
            launch(f"{cell}_forward", *step, from_h[0], *states, hs)
        else:
            launch("gru_gates_forward", *step, from_h[0], h, reset_h)
            launch("gru_candidate_forward", *step, dot(reset_h[t], parts[1], from_h[1]), h, hs)
    return hs, [steps[T].copy() for steps in states], (cell, x, Wx, parts, lengths, gates, states, reset_h)


def recurrent_backward(
    saved: Saved, dhs: Array, dWx: Array | None, dWh: Array | None, db: Array | None, dc: Array | None = None
) -> tuple[Array, Sequence[Array]]:
    cell, x, Wx, parts, lengths, gates, states, reset_h = saved
    (N, T, H), dhs, h, backwards = dhs.shape, dense(dhs), states[0], [part.T for part in parts]
    carried = cupy.zeros((N, H), np.float32)
    beside = cupy.zeros((N, H), np.float32) if dc is None else dc.copy(order="C")  # the LSTM's dc, or the GRU's direct
    dparts = [new(T, N, part.shape[1]) for part in parts]
    for t in reversed(range(T)):
        step = N * H, H, T, t, lengths
        if cell == "tanh":
            launch("tanh_backward", *step, h, dhs, carried, *dparts)
        elif cell == "lstm":
            launch("lstm_backward", *step, gates, states[1], dhs, carried, beside, *dparts)
        else:
            launch("gru_candidate_backward", *step, gates, h, dhs, carried, beside, *dparts)
            launch("gru_gates_backward", *step, gates, h, dot(dparts[1][t], backwards[1]), beside, dparts[0])
        dot(dparts[0][t], backwards[0], carried)

    dgates = _rows(dparts[0])
    if dWh is not None:
        dot(_rows(h[:T]).T, dgates, dWh[:, : dgates.shape[1]])
        if cell == "gru":
            dot(_rows(reset_h).T, _rows(dparts[1]), dWh[:, 2 * H :])
    if cell == "gru":
        dgates = cupy.concatenate([dgates, _rows(dparts[1])], axis=1)
    dxs = dense(affine_backward(x, Wx, dgates, dWx, db).reshape(T, N, len(Wx)).swapaxes(0, 1))
    return dxs, [carried, beside] if cell == "lstm" else [carried + beside]
