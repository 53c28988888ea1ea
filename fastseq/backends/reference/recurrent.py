from collections.abc import Sequence

from fastseq.backends.contract import Array, Cell, Saved
from fastseq.backends.devices import array_module
from fastseq.backends.reference.affine import affine_backward, affine_forward
from fastseq.backends.reference.elementwise import sigmoid

State = Sequence[Array]

# A step maps (x Wx + b, Wh, state) to the next state. Its backward returns the gradients of those three inputs.


def tanh_step(from_x: Array, Wh: Array, state: State) -> tuple[State, Saved]:
    h = array_module(Wh).tanh(from_x + state[0] @ Wh)
    return [h], (state[0], h)


def tanh_step_backward(saved: Saved, Wh: Array, dstate: State) -> tuple[Array, Array, State]:
    h_before, h = saved
    dgates = dstate[0] * (1 - h * h)
    return dgates, h_before.T @ dgates, [dgates @ Wh.T]


def lstm_step(from_x: Array, Wh: Array, state: State) -> tuple[State, Saved]:
    xp = array_module(Wh)
    f, g, i, o = xp.split(from_x + state[0] @ Wh, 4, axis=1)
    f, g, i, o = sigmoid(f), xp.tanh(g), sigmoid(i), sigmoid(o)
    c = f * state[1] + g * i
    tanh_c = xp.tanh(c)
    return [o * tanh_c, c], (f, g, i, o, *state, tanh_c)


def lstm_step_backward(saved: Saved, Wh: Array, dstate: State) -> tuple[Array, Array, State]:
    f, g, i, o, h_before, c_before, tanh_c = saved
    dh, dc = dstate
    dc = dc + dh * o * (1 - tanh_c * tanh_c)
    parts = [dc * c_before * f * (1 - f), dc * i * (1 - g * g), dc * g * i * (1 - i), dh * tanh_c * o * (1 - o)]
    dgates = array_module(dh).hstack(parts)
    return dgates, h_before.T @ dgates, [dgates @ Wh.T, dc * f]


def gru_step(from_x: Array, Wh: Array, state: State) -> tuple[State, Saved]:
    xp, h, gated = array_module(Wh), state[0], 2 * len(Wh)
    z, r = xp.split(sigmoid(from_x[:, :gated] + h @ Wh[:, :gated]), 2, axis=1)
    candidate = xp.tanh(from_x[:, gated:] + (r * h) @ Wh[:, gated:])
    return [h + z * (candidate - h)], (z, r, candidate, h)


def gru_step_backward(saved: Saved, Wh: Array, dstate: State) -> tuple[Array, Array, State]:
    z, r, candidate, h = saved
    xp, dh, gated = array_module(Wh), dstate[0], 2 * len(Wh)
    dcandidate = dh * z * (1 - candidate * candidate)
    drh = dcandidate @ Wh[:, gated:].T
    dzr = xp.hstack([dh * (candidate - h) * z * (1 - z), drh * h * r * (1 - r)])
    dWh = xp.hstack([h.T @ dzr, (r * h).T @ dcandidate])
    return xp.hstack([dzr, dcandidate]), dWh, [dh * (1 - z) + drh * r + dzr @ Wh[:, :gated].T]


STEPS = {
    "tanh": (tanh_step, tanh_step_backward),
    "lstm": (lstm_step, lstm_step_backward),
    "gru": (gru_step, gru_step_backward),
}


def recurrent_forward(
    cell: Cell,
    xs: Array,
    Wx: Array,
    Wh: Array,
    b: Array | None,
    state: Sequence[Array | None],
    lengths: Array | None = None,
) -> tuple[Array, Sequence[Array], Saved]:
    xp, (N, T, D), (H, width) = array_module(xs), xs.shape, Wh.shape
    real = (xp.arange(T) < (xp.full(N, T) if lengths is None else lengths)[:, None])[:, :, None]
    x = xp.where(real, xs, 0).reshape(N * T, D)
    from_x = affine_forward(x, Wx, b).reshape(N, T, width)
    hs, steps = xp.zeros((N, T, H), x.dtype), []
    now = [xp.zeros((N, H), x.dtype) if part is None else part.copy() for part in state]
    for t in range(T):
        after, step = STEPS[cell][0](from_x[:, t], Wh, now)
        hs[:, t] = xp.where(real[:, t], after[0], 0)
        now = [xp.where(real[:, t], new, old) for new, old in zip(after, now, strict=True)]
        steps.append(step)
    return hs, now, (cell, x, Wx, Wh, real, steps)


def recurrent_backward(
    saved: Saved, dhs: Array, dWx: Array | None, dWh: Array | None, db: Array | None, dc: Array | None = None
) -> tuple[Array, Sequence[Array]]:
    cell, x, Wx, Wh, real, steps = saved
    xp, (N, T, H) = array_module(x), dhs.shape
    dhs, dgates = xp.where(real, dhs, 0), xp.zeros((N, T, Wh.shape[1]), x.dtype)
    dstate = list(xp.zeros((2 if cell == "lstm" else 1, N, H), x.dtype))
    if dc is not None:
        dstate[1] += dc
    total = xp.zeros(Wh.shape, x.dtype)
    for t in reversed(range(T)):
        dgates[:, t], dWh_of_step, dstate[:] = STEPS[cell][1](steps[t], Wh, [dstate[0] + dhs[:, t], *dstate[1:]])
        total += dWh_of_step
    if dWh is not None:
        dWh[...] = total
    return affine_backward(x, Wx, dgates.reshape(N * T, Wh.shape[1]), dWx, db).reshape(N, T, len(Wx)), dstate
