# Fast paths for small calls, where Python overhead would dominate. Each checks its own arrays and allocates its own
# result, or else does nothing and returns None, and the caller then takes the general path.

cdef enum:
    SMALL_ARRAY = 4096  # elements
    SMALL_DOUBLE_MATMUL = 4096  # multiplications; BLAS is quicker for more
    SMALL_DOUBLE_FUNCTION = 1024  # exponentials

cdef object FLOAT32 = empty(0, "float32").dtype


cdef class Small:
    """Holds the buffers of one call. `fit` stays true while all of them are small, C-ordered and of its float type."""

    cdef Py_buffer views[6]
    cdef int held
    cdef bint fit
    cdef char code
    cdef Py_ssize_t *shape  # of the buffer last taken

    def __dealloc__(self):
        for i in range(self.held):
            PyBuffer_Release(&self.views[i])

    cdef void *take(self, array, Access access, int ndim, Py_ssize_t first=ANY, Py_ssize_t second=ANY) except? NULL:
        self.fit = self.fit and type(array) is ndarray
        if not self.fit:
            return NULL
        cdef Py_buffer *view = &self.views[self.held]
        PyObject_GetBuffer(array, view, PyBUF_RECORDS if access == WRITE else PyBUF_RECORDS_RO)
        self.held += 1
        self.shape = view.shape
        self.fit = (
            is_flat(view, self.code, c"C")
            and 0 < view.len < SMALL_ARRAY * view.itemsize
            and ndim in (ANY, view.ndim)
            and (first == ANY or first == view.shape[0])
            and (second == ANY or second == view.shape[1])
        )
        return view.buf


cdef inline Small small_call(char code):
    cdef Small call = Small.__new__(Small)
    call.fit, call.code = True, code
    return call


cdef bint are_finite(void *doubles, int64_t count) noexcept:
    """If a value is not finite, NumPy redoes the work, so that it warns or raises according to its errstate."""
    for i in range(count):
        if not isfinite((<double *>doubles)[i]):
            return False
    return True


cdef struct Operands:
    void *x
    void *W
    int64_t R, D, H


cdef bint take_operands(Small call, x, W, Operands *found) except -1:
    found.W = call.take(W, READ, 2)
    if call.fit:
        found.D, found.H = call.shape[0], call.shape[1]
        found.x = call.take(x, READ, 2, ANY, found.D)
    if call.fit:
        found.R = call.shape[0]
        call.fit = found.R * found.H < SMALL_ARRAY and (call.code == c"f" or found.R * found.D * found.H < SMALL_DOUBLE_MATMUL)
    return call.fit


cdef int small_matmul(fs_matrix a, fs_matrix b, void *c, int64_t rows, int64_t depth, int64_t cols, void *bias, void *b_sums) except -1:
    global calls_made
    cdef fs_matmul_args p
    memset(&p, 0, sizeof(p))
    p.a, p.b, p.c, p.alpha = a, b, fs_rows(<float *>c, cols), 1
    p.rows, p.depth, p.cols, p.bias, p.b_sums = rows, depth, cols, <float *>bias, <float *>b_sums
    calls_made += 1
    return check(fs_matmul(&p))


def small_affine(x, W, b, bint doubles):
    """Returns x W + b."""
    cdef Small call = small_call(c"d" if doubles else c"f")
    cdef Operands o
    if tapes or not take_operands(call, x, W, &o):
        return None
    cdef void *bias = NULL if b is None else call.take(b, READ, 1, o.H)
    y = empty((o.R, o.H)) if doubles else empty((o.R, o.H), FLOAT32)
    cdef void *out = call.take(y, WRITE, 2)
    if not call.fit:
        return None
    if doubles:
        fs_doubles_affine(<double *>o.x, <double *>o.W, <double *>bias, <double *>out, o.R, o.D, o.H)
        return y if are_finite(out, o.R * o.H) else None
    small_matmul(fs_matrix(<float *>o.x, o.D, 1), fs_matrix(<float *>o.W, o.H, 1), out, o.R, o.D, o.H, bias, NULL)
    return y


def small_affine_backward(x, W, dy, dW, db, bint doubles):
    """Returns dx."""
    cdef Small call = small_call(c"d" if doubles else c"f")
    cdef Operands o
    if dW is None or not take_operands(call, x, W, &o):
        return None
    cdef void *given = call.take(dy, READ, 2, o.R, o.H)
    cdef void *into_W = call.take(dW, WRITE, 2, o.D, o.H)
    cdef void *into_b = NULL if db is None else call.take(db, WRITE, 1, o.H)
    dx = empty((o.R, o.D)) if doubles else empty((o.R, o.D), FLOAT32)
    cdef void *into_x = call.take(dx, WRITE, 2)
    if not call.fit:
        return None
    cdef fs_matrix slopes = fs_matrix(<float *>given, o.H, 1)
    if doubles:
        fs_doubles_affine_backward(
            <double *>o.x, <double *>o.W, <double *>given, <double *>into_x, <double *>into_W, <double *>into_b, o.R, o.D, o.H
        )
        return dx if are_finite(into_x, o.R * o.D) and are_finite(into_W, o.D * o.H) else None
    small_matmul(slopes, fs_matrix(<float *>o.W, 1, o.H), into_x, o.R, o.H, o.D, NULL, NULL)
    small_matmul(fs_matrix(<float *>o.x, 1, o.D), slopes, into_W, o.D, o.R, o.H, NULL, into_b)
    return dx


def small_sigmoid(x):
    """Returns the sigmoid of a flat float64 array."""
    cdef Small call = small_call(c"d")
    cdef double *given = <double *>call.take(x, READ, 1)
    if not call.fit or call.shape[0] > SMALL_DOUBLE_FUNCTION:
        return None
    cdef int64_t count = call.shape[0]
    y = empty(count)
    fs_doubles_sigmoid(given, <double *>call.take(y, WRITE, 1), count)
    return y


def small_loss(logits, labels):
    """Returns the mean cross-entropy of float64 logits, and its gradient."""
    cdef Small call = small_call(c"d")
    cdef double *given = <double *>call.take(logits, READ, 2)
    if not call.fit or call.shape[0] * call.shape[1] > SMALL_DOUBLE_FUNCTION:
        return None
    cdef int64_t R = call.shape[0], V = call.shape[1]
    slopes = empty((R, V))
    cdef double *out = <double *>call.take(slopes, WRITE, 2)
    call.code = c"l" if sizeof(long) == 8 else c"q"
    cdef int64_t *classes = <int64_t *>call.take(labels, READ, 1, R)
    if not call.fit:
        return None
    check_range(&call.views[call.held - 1], -1, V)
    return fs_doubles_loss(given, classes, out, R, V), slopes


def small_descents(rules, params, grads):
    """Runs SGD on float64 weights until it meets one that it cannot handle. Returns how many it updated."""
    cdef Small call
    cdef double *param
    cdef double *grad
    cdef int64_t count
    for i in range(len(params)):
        call = small_call(c"d")
        param = <double *>call.take(params[i], WRITE, ANY)
        grad = <double *>call.take(grads[i], READ, ANY)
        if not (call.fit and have_one_shape(&call.views[0], &call.views[1])):
            return i
        count = call.views[0].len // 8
        if grad < param + count and param < grad + count:  # they overlap
            return i
        fs_doubles_descend(param, grad, rules[i][0], rules[i][1], count)
    return len(params)
