from collections.abc import Sequence

from fastseq.backends.contract import Array, Cell, Saved
from fastseq.backends.devices import array_module
from fastseq.backends.reference.affine import affine_backward, affine_forward
from fastseq.backends.reference.arrays import empty

State = Sequence[Array]


def tanh_step(gates: Array, state: State) -> tuple[State, Saved]:
    h = array_module(gates).tanh(gates)
    return [h], h


def tanh_step_backward(h: Saved, dstate: State) -> tuple[Array, State]:
    return dstate[0] * (1 - h * h), []


def lstm_step(gates: Array, state: State) -> tuple[State, Saved]:
    xp = array_module(gates)
    f, g, i, o = xp.split(gates, 4, axis=1)
    f, i, o = (0.5 + 0.5 * xp.tanh(0.5 * gate) for gate in (f, i, o))  # a sigmoid that cannot overflow
    g = xp.tanh(g)
    c = f * state[1] + g * i
    tanh_c = xp.tanh(c)
    return [o * tanh_c, c], (f, g, i, o, state[1], tanh_c)


def lstm_step_backward(saved: Saved, dstate: State) -> tuple[Array, State]:
    f, g, i, o, c_before, tanh_c = saved
    dh, dc = dstate
    dc = dc + dh * o * (1 - tanh_c * tanh_c)
    dgates = [dc * c_before * f * (1 - f), dc * i * (1 - g * g), dc * g * i * (1 - i), dh * tanh_c * o * (1 - o)]
    return array_module(dh).concatenate(dgates, axis=1), [dc * f]


# A step maps (gates, state) to the next state; its backward gives dgates and the gradient of the state past h.
STEPS = {"tanh": (tanh_step, tanh_step_backward), "lstm": (lstm_step, lstm_step_backward)}


def recurrent_forward(
    cell: Cell, xs: Array, Wx: Array, Wh: Array, b: Array, state: Sequence[Array]
) -> tuple[Array, Sequence[Array], Saved]:
    (N, T, D), H = xs.shape, len(Wh)
    from_input = affine_forward(xs.reshape(N * T, D), Wx, b).reshape(N, T, len(b))
    hs, hs_before, steps = empty((N, T, H), xs), empty((N, T, H), xs), []
    state = [part.copy() for part in state]
    for t in range(T):
        hs_before[:, t] = state[0]
        state, step = STEPS[cell][0](from_input[:, t] + state[0] @ Wh, state)
        hs[:, t] = state[0]
        steps.append(step)
    return hs, [part.copy() for part in state], (cell, xs, Wx, Wh, hs_before, steps, len(state))


def recurrent_backward(saved: Saved, dhs: Array, dWx: Array, dWh: Array, db: Array) -> tuple[Array, Array]:
    cell, xs, Wx, Wh, hs_before, steps, state_parts = saved
    (N, T, D), (H, width) = xs.shape, Wh.shape
    dgates = empty((N, T, width), xs)
    dh, *drest = array_module(xs).zeros((state_parts, N, H), xs.dtype)
    for t in reversed(range(T)):
        dgates[:, t], drest[:] = STEPS[cell][1](steps[t], [dh + dhs[:, t], *drest])
        dh = dgates[:, t] @ Wh.T
    dgates = dgates.reshape(N * T, width)
    dWh[...] = hs_before.reshape(N * T, H).T @ dgates
    return affine_backward(xs.reshape(N * T, D), Wx, dgates, dWx, db).reshape(N, T, D), dh
