"""Only h Wh depends on the previous step. Every other matmul covers all the steps at once.

The kernel ignores sequence lengths. Padded steps run on zeros and get no gradient, so they do not affect the others.
"""

from collections.abc import Sequence

import numpy as np

from fastseq.backends.contract import Array, Cell, Saved
from fastseq.backends.cpu import _fastseq_kernels as kernels
from fastseq.backends.cpu.affine import affine_backward, affine_forward, weight_gradients
from fastseq.backends.cpu.arrays import copied, dense, is_matrix, matrix, new, overwriting


def without_padding(x: Array, padding: Array) -> Array:
    x = copied(x)
    x[padding] = 0
    return x


def recurrent_forward(
    cell: Cell,
    xs: Array,
    Wx: Array,
    Wh: Array,
    b: Array | None,
    state: Sequence[Array | None],
    lengths: Array | None = None,
) -> tuple[Array, Sequence[Array], Saved]:
    (N, T, D), (H, width) = xs.shape, Wh.shape
    padding = None if lengths is None else np.arange(T) >= lengths[:, None]
    x = (xs if padding is None else without_padding(xs, padding)).reshape(N * T, D)
    gates = affine_forward(x, Wx, b).reshape(N, T, width)
    hs, h_before, memory = new(N, T, H), new(N, T, H), None if cell == "tanh" else new(N, T, H)
    recurrence, last = (cell, matrix(Wh), gates, h_before, memory), [new(N, H) for _ in state]
    kernels.recurrence_forward(recurrence, [part if part is None else dense(part) for part in state], hs, last)

    if lengths is not None:
        hs[padding] = 0
        short = np.flatnonzero(lengths < T)
        for part, before in zip(last, (h_before, memory), strict=False):
            part[short] = before[short, lengths[short]]  # type: ignore[index]
    return hs, last, (recurrence, x, Wx, padding)


def recurrent_backward(
    saved: Saved, dhs: Array, dWx: Array | None, dWh: Array | None, db: Array | None, dc: Array | None = None
) -> tuple[Array, Sequence[Array]]:
    recurrence, x, Wx, padding = saved
    cell, _, gates, h_before, memory = recurrence
    (N, T, H), width = dhs.shape, gates.shape[2]
    dhs = dense(dhs) if padding is None else without_padding(dhs, padding)
    dgates, dstate = new(N, T, width), [new(N, H) for _ in range(2 if cell == "lstm" else 1)]
    kernels.recurrence_backward(recurrence, dhs, dc if dc is None else dense(dc), dgates, dstate)

    dgates = dgates.reshape(N * T, width)
    dx = affine_backward(x, Wx, dgates, dWx, db)
    if dWh is not None:
        from_h = 2 * H if cell == "gru" else width  # the GRU's candidate sees r h instead
        with overwriting(dWh, is_matrix) as dWh:
            weight_gradients(h_before.reshape(N * T, H), dgates[:, :from_h], dWh[:, :from_h], None)
            if from_h < width:
                weight_gradients(memory.reshape(N * T, H), dgates[:, from_h:], dWh[:, from_h:], None)
    return dx.reshape(N, T, x.shape[1]), dstate
