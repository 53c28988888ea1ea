cdef dict CELLS = {"tanh": FS_CELL_TANH, "lstm": FS_CELL_LSTM, "gru": FS_CELL_GRU}


cdef fs_recurrence describe_recurrence(Call call, recurrence, Access access) except *:
    cdef fs_recurrence r
    cell, weights, gates, h_before, memory = recurrence
    r.cell = CELLS[cell]
    r.width = len(weights)
    r.weights = call.matrix(weights, READ, (r.width, fs_cell_gates(r.cell) * r.width))
    r.gates = call.floats(gates, access, (ANY, ANY, fs_cell_gates(r.cell) * r.width))
    r.batch, r.steps = call.shape[0], call.shape[1]
    r.h_before = call.floats(h_before, access, (r.batch, r.steps, r.width))
    r.memory = NULL if r.cell == FS_CELL_TANH else call.floats(memory, access, (r.batch, r.steps, r.width))
    return r


cdef fs_state describe_state(Call call, const fs_recurrence *r, parts, Access access) except *:
    """A part that is only read may be None."""
    cdef float *pointers[2]
    pointers[0] = pointers[1] = NULL
    for i in range(2 if r.cell == FS_CELL_LSTM else 1):
        if access == WRITE or parts[i] is not None:
            pointers[i] = call.floats(parts[i], access, (r.batch, r.width))
    return fs_state(pointers[0], pointers[1])


def recurrence_forward(recurrence, first, hs, last):
    cdef Call call = Call()
    cdef fs_recurrence r = describe_recurrence(call, recurrence, WRITE)
    cdef fs_state start = describe_state(call, &r, first, READ), end = describe_state(call, &r, last, WRITE)
    cdef float *out = call.floats(hs, WRITE, (r.batch, r.steps, r.width))
    with nogil:
        status = fs_recurrence_forward(&r, start, out, end)
    check(status)


def recurrence_backward(recurrence, dhs, dc_last, dgates, dfirst):
    cdef Call call = Call()
    cdef fs_recurrence r = describe_recurrence(call, recurrence, READ)
    cdef const float *above = call.floats(dhs, READ, (r.batch, r.steps, r.width))
    cdef const float *after = call.optional_floats(dc_last, READ, (r.batch, r.width))
    cdef float *into_gates = call.floats(dgates, WRITE, (r.batch, r.steps, fs_cell_gates(r.cell) * r.width))
    cdef fs_state into_first = describe_state(call, &r, dfirst, WRITE)
    with nogil:
        status = fs_recurrence_backward(&r, above, after, into_gates, into_first)
    check(status)
