# Ops that take a list of arrays in one call. Each array is read as flat, contiguous memory.

cdef class Lists:
    """Holds the buffers of a call's weights until it ends."""

    cdef Py_buffer *views
    cdef Py_ssize_t held
    cdef fs_weight *weights
    cdef char order  # of the last param: "C" or "F"
    cdef Py_buffer *param

    def __cinit__(self, Py_ssize_t count):
        self.views = <Py_buffer *>PyMem_Malloc(5 * count * sizeof(Py_buffer))
        self.weights = <fs_weight *>PyMem_Calloc(count, sizeof(fs_weight))
        if not (self.views and self.weights):
            raise MemoryError("cannot allocate a kernel's arguments")

    def __dealloc__(self):
        for i in range(self.held):
            PyBuffer_Release(&self.views[i])
        PyMem_Free(self.views)
        PyMem_Free(self.weights)

    cdef Py_buffer *take(self, array, Access access) except NULL:
        PyObject_GetBuffer(array, &self.views[self.held], PyBUF_RECORDS if access == WRITE else PyBUF_RECORDS_RO)
        self.held += 1
        return &self.views[self.held - 1]

    cdef bint take_param(self, array, Access access, fs_weight *weight) except -1:
        """Returns whether a kernel can address the array."""
        self.param = self.take(array, access)
        self.order = c"C" if PyBuffer_IsContiguous(self.param, c"C") else c"F"
        weight.param, weight.count = <float *>self.param.buf, self.param.len // 4
        return is_flat(self.param, c"f", self.order)

    cdef bint take_beside(self, array, Access access, float **pointer) except -1:
        """Like `take_param`, for an array that belongs to the last param."""
        cdef Py_buffer *view = self.take(array, access)
        if not have_one_shape(view, self.param):
            raise ValueError("a kernel got an array that does not have its weight's shape")
        pointer[0] = <float *>view.buf
        return is_flat(view, c"f", self.order)

    cdef bint take_rows(self, rows, fs_weight *weight) except -1:
        cdef Py_buffer *view = self.take(rows, READ)
        if self.param.ndim != 2 or view.ndim != 1 or not (is_flat(view, c"l", c"C") or is_flat(view, c"q", c"C")) or view.itemsize != 8:
            raise ValueError("a kernel got rows that are not a flat int64 array, or not of a matrix")
        check_range(view, 0, self.param.shape[0])
        weight.rows, weight.row_count, weight.width = <int64_t *>view.buf, view.shape[0], self.param.shape[1]
        return self.order == c"C"


cdef fs_rule describe_rule(rule) except *:
    cdef fs_rule r = fs_rule(rule.kind, rule[0], 0, 0, 0, 0)
    if not FS_DECAY <= r.kind <= FS_ADAM:
        raise ValueError("a kernel got an unknown rule")
    if r.kind >= FS_DESCENT:
        r.lr = rule[1]
    if r.kind >= FS_MOMENTUM:
        r.first, r.second, r.third = rule[2], rule[3], rule[4]
    if r.kind == FS_ADAM:  # subtract in double, since the betas are near 1
        r.first, r.second = 1 - <double>rule[2], 1 - <double>rule[3]
    return r


def update(rules, params, grads, states, rows=None):
    """Returns False, and changes nothing, unless each weight's arrays are float32 and contiguous in one order."""
    global calls_made
    cdef Py_ssize_t count = len(params)
    cdef Lists lists = Lists.__new__(Lists, count)
    cdef fs_weight *w
    cdef fs_rule described
    rule = NotImplemented
    for i in range(count):
        w = &lists.weights[i]
        if rules[i] is not rule:
            rule = rules[i]
            described = describe_rule(rule)
        w.rule = described
        if not (
            lists.take_param(params[i], WRITE, w)
            and (described.kind < FS_DESCENT or lists.take_beside(grads[i], READ, <float **>&w.grad))
            and (described.kind < FS_MOMENTUM or lists.take_beside(states[0][i], WRITE, &w.mean))
            and (described.kind < FS_ADAM or lists.take_beside(states[1][i], WRITE, &w.square))
            and (rows is None or rows[i] is None or lists.take_rows(rows[i], w))
        ):
            return False
    calls_made += 1
    with nogil:
        fs_update(lists.weights, count)
    return True


def norms(arrays, out):
    """Returns False unless every array is float32 and contiguous."""
    cdef Py_ssize_t count = len(arrays)
    cdef Lists lists = Lists.__new__(Lists, count)
    for i in range(count):
        if not lists.take_param(arrays[i], READ, &lists.weights[i]):
            return False
    cdef Call call = Call()
    cdef double *found = <double *>call.dense(out, WRITE, b"d", 8, (count,))
    with nogil:
        status = fs_norms(lists.weights, count, found)
    check(status)
    return True


def start_apart(arrays):
    """Returns whether the arrays start at distinct addresses. NumPy is far slower at giving an address."""
    cdef Py_buffer view
    cdef set starts = set()
    for array in arrays:
        if type(array) is not ndarray or array.dtype.kind != "f":
            return False
        PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
        start = <size_t>view.buf
        PyBuffer_Release(&view)
        if start in starts:
            return False
        starts.add(start)
    return True
