cdef fs_add_norm describe_norm(Call call, norm, rows, Access access) except *:
    cdef fs_add_norm n
    memset(&n, 0, sizeof(n))
    n.rows, n.width = rows.shape
    n.dropout = describe_dropout(norm.dropout)
    if norm.gamma is not None:
        n.gamma = call.floats(norm.gamma, READ, (n.width,))
        n.beta = call.optional_floats(norm.beta, READ, (n.width,))
        n.epsilon = norm.epsilon
        n.centred = norm.centred
    if norm.normal is not None:
        n.normal = call.floats(norm.normal, access, (n.rows, n.width))
        n.scales = call.floats(norm.scales, access, (n.rows,))
    return n


cdef class AddNorm(Repeatable):
    cdef fs_add_norm norm
    cdef fs_rows x, branch, total, out

    cdef fs_status kernel(self) noexcept nogil:
        fs_add_norm_forward(&self.norm, self.x, self.branch, self.total, self.out)
        return FS_OK


def add_norm_forward(norm, x, branch, total, out):
    cdef AddNorm call = AddNorm.__new__(AddNorm)
    call.norm = describe_norm(call, norm, x, WRITE)
    cdef tuple shape = (call.norm.rows, call.norm.width)
    if (norm.gamma is None) != (out is None) or (out is None and total is None) or (branch is None and total is not None):
        raise ValueError("add_norm got outputs that do not match its inputs")
    call.x = call.rows(x, READ, shape)
    call.branch = call.optional_rows(branch, READ, shape)
    call.total = call.optional_rows(total, WRITE, shape)
    call.out = call.optional_rows(out, WRITE, shape)
    call.run_and_note()


def add_norm_backward(norm, dout, dtotal, dx, dbranch, dgamma, dbeta):
    cdef Call call = Call()
    if norm.gamma is None or norm.normal is None:
        raise ValueError("add_norm_backward needs a norm and the values that forward saved")
    cdef fs_add_norm n = describe_norm(call, norm, dout, READ)
    cdef tuple shape = (n.rows, n.width)
    cdef fs_rows above = call.rows(dout, READ, shape), around = call.optional_rows(dtotal, READ, shape)
    cdef fs_rows into_x = call.rows(dx, WRITE, shape), into_branch = call.optional_rows(dbranch, WRITE, shape)
    cdef float *into_gamma = call.optional_floats(dgamma, WRITE, (n.width,))
    cdef float *into_beta = call.optional_floats(dbeta, WRITE, (n.width,))
    with nogil:
        status = fs_add_norm_backward(&n, above, around, into_x, into_branch, into_gamma, into_beta)
    check(status)
