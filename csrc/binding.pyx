# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""Turns buffers into pointers, checks their sizes, and calls the C API without the GIL.

The layers give users their errors. The checks here are the last guard before raw memory.
"""

import sys

from cpython.buffer cimport (
    PyBUF_RECORDS, PyBUF_RECORDS_RO, PyBuffer_FillInfo, PyBuffer_IsContiguous, PyBuffer_Release, PyObject_GetBuffer,
)
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memset, strchr

from c_api cimport *

fs_init()

MAX_THREADS = FS_MAX_THREADS
IDLE_MEMORY_CAP = FS_IDLE_MEMORY_CAP
ATTENTION_STATS = FS_ATTENTION_STATS
CLASS_TILE = FS_CLASS_TILE

cdef int64_t calls_made = 0
cdef char NATIVE_ORDER = c"<" if sys.byteorder == "little" else c">"


# ---- Runtime ----

def instruction_sets():
    names = []
    while fs_isa_name(len(names)):
        names.append(fs_isa_name(len(names)).decode())
    return names


def select_instruction_set(str name):
    fs_select_isa(instruction_sets().index(name))


def instruction_set():
    return fs_current_isa().decode()


def set_threads(int threads):
    if not 1 <= threads <= FS_MAX_THREADS:
        raise ValueError(f"threads must be from 1 to {FS_MAX_THREADS}")
    fs_set_threads(threads)


def get_threads():
    return fs_get_threads()


def idle_memory():
    return fs_idle_memory()


def call_count():
    """How many kernel calls were made, so that tests can tell that the compiled path ran."""
    return calls_made


cdef class Block:
    """Memory for an array, recycled when the last view of it dies."""

    cdef void *data
    cdef Py_ssize_t size

    def __cinit__(self, Py_ssize_t size):
        self.data = fs_alloc(size) if size >= 0 else NULL
        if not self.data:
            raise MemoryError(f"cannot allocate {size:,} bytes")
        self.size = size

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.size, False, flags)

    def __dealloc__(self):
        fs_free(self.data)


# ---- Buffers to pointers ----

cdef enum:
    MOST_BUFFERS = 16
    ANY = -1  # an axis of any length

cdef enum Access:
    READ
    WRITE


cdef class Call:
    """Holds the buffers of one kernel call until it ends."""

    cdef Py_buffer views[MOST_BUFFERS]
    cdef int held
    cdef Py_ssize_t *shape  # of the buffer last taken

    def __cinit__(self):
        global calls_made
        calls_made += 1

    def __dealloc__(self):
        for i in range(self.held):
            PyBuffer_Release(&self.views[i])

    cdef Py_buffer *take(self, array, Access access, const char *formats, int itemsize, tuple shape) except NULL:
        cdef Py_buffer *view = &self.views[self.held]
        PyObject_GetBuffer(array, view, PyBUF_RECORDS if access == WRITE else PyBUF_RECORDS_RO)
        self.held += 1
        cdef const char *code = view.format + (view.format[0] in (c"@", c"=", NATIVE_ORDER))
        if view.itemsize != itemsize or not strchr(formats, code[0]) or code[1]:
            raise TypeError(f"a kernel got format {view.format.decode()!r}, not native {formats.decode()!r}")
        if view.ndim != len(shape):
            raise ValueError(f"a kernel got {view.ndim} axes, not {len(shape)}")
        cdef int64_t wanted
        cdef size_t offsets = <size_t>view.buf
        for axis in range(view.ndim):
            wanted = shape[axis]
            if wanted != ANY and wanted != view.shape[axis]:
                raise ValueError(f"a kernel got length {view.shape[axis]} on axis {axis}, not {wanted}")
            if view.shape[axis] > 1:
                offsets |= <size_t>view.strides[axis]
        if view.len and offsets % itemsize:
            raise ValueError("a kernel got an unaligned array")
        self.shape = view.shape
        return view

    cdef void *dense(self, array, Access access, const char *formats, int itemsize, tuple shape) except? NULL:
        cdef Py_buffer *view = self.take(array, access, formats, itemsize, shape)
        if not PyBuffer_IsContiguous(view, b"C"):
            raise ValueError("a kernel got a strided array where it needs a contiguous one")
        return view.buf

    cdef float *floats(self, array, Access access, tuple shape) except? NULL:
        return <float *>self.dense(array, access, b"f", 4, shape)

    cdef const int64_t *integers(self, array, int64_t count, int64_t low, int64_t end) except? NULL:
        cdef const int64_t *values = <int64_t *>self.dense(array, READ, b"lq", 8, (count,))
        for i in range(self.shape[0]):
            if not low <= values[i] < end:
                raise IndexError(f"a kernel got {values[i]}, outside {low} to {end - 1}")
        return values

    cdef Py_buffer *take_rows(self, array, Access access, tuple shape) except NULL:
        cdef Py_buffer *view = self.take(array, access, b"f", 4, shape)
        if stride(view, view.ndim - 1) != 1:
            raise ValueError("a kernel got an array whose rows are not contiguous")
        return view

    cdef fs_rows rows(self, array, Access access, tuple shape) except *:
        cdef Py_buffer *view = self.take_rows(array, access, shape)
        return fs_rows(<float *>view.buf, stride(view, 0))

    cdef fs_heads heads(self, array, Access access, tuple shape) except *:
        cdef Py_buffer *view = self.take_rows(array, access, shape)
        return fs_heads(<float *>view.buf, stride(view, 0), stride(view, 1), stride(view, 2))

    cdef fs_matrix matrix(self, array, Access access, tuple shape) except *:
        cdef Py_buffer *view = self.take(array, access, b"f", 4, shape)
        if stride(view, 0) != 1 and stride(view, 1) != 1:
            raise ValueError("a kernel got a matrix with neither rows nor columns contiguous")
        return fs_matrix(<float *>view.buf, stride(view, 0), stride(view, 1))


cdef inline int64_t stride(Py_buffer *view, int axis) noexcept:
    """In elements. A stride that is never stepped over may be anything, and is reported as 1."""
    return view.strides[axis] // view.itemsize if view.shape[axis] > 1 and view.len else 1


cdef int check(fs_status status) except -1:
    if status != FS_OK:
        raise MemoryError("cannot allocate a kernel's scratch memory")
    return 0


# ---- Ops: fastseq.h has the shapes ----

def matmul(a, b, c, bias=None, b_sums=None, float alpha=1, bint accumulate=False):
    cdef Call call = Call()
    cdef fs_product p
    p.a = call.matrix(a, READ, (ANY, ANY))
    p.rows, p.depth = call.shape[0], call.shape[1]
    p.b = call.matrix(b, READ, (p.depth, ANY))
    p.cols = call.shape[1]
    p.c = call.rows(c, WRITE, (p.rows, p.cols))
    p.bias = NULL if bias is None else call.floats(bias, READ, (p.cols,))
    p.b_sums = NULL if b_sums is None else call.floats(b_sums, WRITE, (p.cols,))
    p.alpha, p.accumulate = alpha, accumulate
    with nogil:
        status = fs_matmul(&p)
    check(status)


def gather(table, ids, out):
    cdef Call call = Call()
    cdef fs_rows source = call.rows(table, READ, (ANY, ANY))
    cdef int64_t table_rows = call.shape[0], width = call.shape[1]
    cdef const int64_t *index = call.integers(ids, ANY, 0, table_rows)
    cdef int64_t count = call.shape[0]
    cdef fs_rows target = call.rows(out, WRITE, (count, width))
    with nogil:
        fs_gather(source, index, count, width, target)


def scatter(values, ids, table):
    cdef Call call = Call()
    cdef fs_rows target = call.rows(table, WRITE, (ANY, ANY))
    cdef int64_t table_rows = call.shape[0], width = call.shape[1]
    cdef const int64_t *index = call.integers(ids, ANY, 0, table_rows)
    cdef int64_t count = call.shape[0]
    cdef fs_rows source = call.rows(values, READ, (count, width))
    with nogil:
        fs_scatter(source, index, count, width, target, table_rows)


cdef fs_loss describe_loss(Call call, scores, Access access, labels, float smoothing) except *:
    cdef fs_loss loss
    loss.scores = call.rows(scores, access, (ANY, ANY))
    loss.rows, loss.classes = call.shape[0], call.shape[1]
    loss.labels = call.integers(labels, loss.rows, -1, loss.classes)
    loss.smoothing = smoothing
    loss.stats = NULL
    return loss


def loss_forward(scores, labels, float smoothing, stats, losses):
    cdef Call call = Call()
    cdef fs_loss loss = describe_loss(call, scores, READ, labels, smoothing)
    loss.stats = <fs_softmax_stats *>call.floats(stats, WRITE, (loss.rows, 2))
    cdef double *out = <double *>call.dense(losses, WRITE, b"d", 8, (loss.rows,))
    with nogil:
        fs_loss_forward(&loss, out)


def loss_backward(scores, labels, float smoothing, stats, float weight, gradient):
    cdef Call call = Call()
    cdef fs_loss loss = describe_loss(call, scores, READ, labels, smoothing)
    loss.stats = <fs_softmax_stats *>call.floats(stats, READ, (loss.rows, 2))
    cdef fs_rows out = call.rows(gradient, WRITE, (loss.rows, loss.classes))
    with nogil:
        fs_loss_backward(&loss, weight, out)


def loss_in_place(scores, labels, float smoothing, losses):
    cdef Call call = Call()
    cdef fs_loss loss = describe_loss(call, scores, WRITE, labels, smoothing)
    cdef double *out = <double *>call.dense(losses, WRITE, b"d", 8, (loss.rows,))
    with nogil:
        fs_loss_in_place(&loss, out)


cdef fs_tiled_loss describe_tiled_loss(Call call, problem, exps, factors, Access access) except *:
    cdef fs_tiled_loss loss
    loss.x = call.rows(problem.x, READ, (ANY, ANY))
    loss.rows, loss.width = call.shape[0], call.shape[1]
    loss.weights = call.matrix(problem.W, READ, (loss.width, ANY))
    loss.classes = call.shape[1]
    if not (loss.rows and loss.width):
        raise ValueError("the tiled loss got an empty input")
    loss.labels = call.integers(problem.labels, loss.rows, 0, loss.classes)
    loss.smoothing = problem.smoothing
    cdef int64_t tiles = (loss.classes + FS_CLASS_TILE - 1) // FS_CLASS_TILE
    loss.exps = call.floats(exps, access, (tiles, loss.rows, FS_CLASS_TILE))
    loss.factors = call.floats(factors, access, (tiles, loss.rows))
    return loss


def tiled_loss_forward(problem, exps, factors, losses):
    cdef Call call = Call()
    cdef fs_tiled_loss loss = describe_tiled_loss(call, problem, exps, factors, WRITE)
    cdef const float *bias = call.floats(problem.b, READ, (loss.classes,))
    cdef double *out = <double *>call.dense(losses, WRITE, b"d", 8, (loss.rows,))
    with nogil:
        status = fs_tiled_loss_forward(&loss, bias, out)
    check(status)


def tiled_loss_backward(problem, exps, factors, float weight, bint accumulate, dx, dW, db):
    cdef Call call = Call()
    cdef fs_tiled_loss loss = describe_tiled_loss(call, problem, exps, factors, READ)
    cdef fs_rows into_x = call.rows(dx, WRITE, (loss.rows, loss.width))
    cdef fs_matrix into_weights = call.matrix(dW, WRITE, (loss.width, loss.classes))
    cdef float *into_bias = call.floats(db, WRITE, (loss.classes,))
    with nogil:
        status = fs_tiled_loss_backward(&loss, weight, accumulate, into_x, into_weights, into_bias)
    check(status)


cdef fs_recurrence describe_recurrence(Call call, str cell, weights, gates, memory, Access access) except *:
    cdef fs_recurrence r
    r.cell = {"tanh": FS_CELL_TANH, "lstm": FS_CELL_LSTM}[cell]
    r.width = len(weights)
    r.weights = call.matrix(weights, READ, (r.width, fs_cell_gates(r.cell) * r.width))
    r.gates = call.floats(gates, access, (ANY, ANY, fs_cell_gates(r.cell) * r.width))
    r.batch, r.steps = call.shape[0], call.shape[1]
    r.memory = call.floats(memory, access, (r.batch, r.steps + 1, r.width)) if r.cell == FS_CELL_LSTM else NULL
    return r


def recurrence_forward(str cell, weights, gates, memory, h0, hs):
    cdef Call call = Call()
    cdef fs_recurrence r = describe_recurrence(call, cell, weights, gates, memory, WRITE)
    cdef const float *start = call.floats(h0, READ, (r.batch, r.width))
    cdef float *out = call.floats(hs, WRITE, (r.batch, r.steps, r.width))
    with nogil:
        status = fs_recurrence_forward(&r, start, out)
    check(status)


def recurrence_backward(str cell, weights, gates, memory, dhs, dgates, dh0):
    cdef Call call = Call()
    cdef fs_recurrence r = describe_recurrence(call, cell, weights, gates, memory, READ)
    cdef const float *above = call.floats(dhs, READ, (r.batch, r.steps, r.width))
    cdef float *into_gates = call.floats(dgates, WRITE, (r.batch, r.steps, fs_cell_gates(r.cell) * r.width))
    cdef float *into_start = call.floats(dh0, WRITE, (r.batch, r.width))
    with nogil:
        status = fs_recurrence_backward(&r, above, into_gates, into_start)
    check(status)


cdef fs_dropout describe_dropout(draw) except *:
    return fs_dropout(0, 0, 1) if draw is None else fs_dropout(draw.key, draw.threshold, draw.scale)


def dropout(x, draw, out):
    cdef Call call = Call()
    cdef fs_dropout d = describe_dropout(draw)
    cdef fs_rows source = call.rows(x, READ, (ANY, ANY))
    cdef int64_t rows = call.shape[0], cols = call.shape[1]
    cdef fs_rows target = call.rows(out, WRITE, (rows, cols))
    with nogil:
        fs_apply_dropout(&d, source, rows, cols, target)


cdef const int64_t *sequence_offsets(Call call, array, int64_t count, int64_t total) except NULL:
    cdef const int64_t *values = call.integers(array, count, 0, total + 1)
    count = call.shape[0]
    cdef bint valid = count > 1 and values[0] == 0 and values[count - 1] == total
    for i in range(1, count):
        valid = valid and values[i - 1] <= values[i]
    if not valid:
        raise ValueError(f"offsets must rise from 0 to {total}")
    return values


cdef fs_attention describe_attention(Call call, problem, saved, Access access) except *:
    cdef fs_attention a
    cdef Py_buffer *mask
    memset(&a, 0, sizeof(a))
    a.batch, a.heads, a.queries, a.key_width = problem.q.shape
    a.keys, a.value_width = problem.v.shape[2:]
    a.q = call.heads(problem.q, READ, (a.batch, a.heads, a.queries, a.key_width))
    a.k = call.heads(problem.k, READ, (a.batch, a.heads, a.keys, a.key_width))
    a.v = call.heads(problem.v, READ, (a.batch, a.heads, a.keys, a.value_width))
    if problem.bias is not None:
        a.bias = call.heads(problem.bias, READ, (a.batch, a.heads, a.queries, a.keys))
    if problem.mask is not None:
        mask = call.take(problem.mask, READ, b"?", 1, (a.batch, a.heads, a.queries, a.keys))
        a.mask = fs_mask(<uint8_t *>mask.buf, stride(mask, 0), stride(mask, 1), stride(mask, 2), stride(mask, 3))
    a.query_offsets = sequence_offsets(call, problem.query_offsets, ANY, a.queries)
    a.sequences = call.shape[0] - 1
    a.key_offsets = sequence_offsets(call, problem.key_offsets, a.sequences + 1, a.keys)
    a.scale, a.causal, a.dropout = problem.scale, problem.causal, describe_dropout(problem.dropout)
    a.saved = call.floats(saved, access, (a.batch, a.heads, a.queries, a.value_width + FS_ATTENTION_STATS))
    return a


def attention_forward(problem, saved, out):
    cdef Call call = Call()
    cdef fs_attention a = describe_attention(call, problem, saved, WRITE)
    cdef fs_heads target = call.heads(out, WRITE, (a.batch, a.heads, a.queries, a.value_width))
    with nogil:
        status = fs_attention_forward(&a, target)
    check(status)


def attention_backward(problem, saved, dout, dq, dk, dv, dbias):
    cdef Call call = Call()
    cdef fs_attention a = describe_attention(call, problem, saved, READ)
    cdef fs_attention_grads g
    g.dout = call.heads(dout, READ, (a.batch, a.heads, a.queries, a.value_width))
    g.dq = call.heads(dq, WRITE, (a.batch, a.heads, a.queries, a.key_width))
    g.dk = call.heads(dk, WRITE, (a.batch, a.heads, a.keys, a.key_width))
    g.dv = call.heads(dv, WRITE, (a.batch, a.heads, a.keys, a.value_width))
    g.dbias.data = NULL
    if dbias is not None:
        g.dbias = call.heads(dbias, WRITE, (a.batch, a.heads, a.queries, a.keys))
    with nogil:
        status = fs_attention_backward(&a, &g)
    check(status)


def attention_weights(problem, saved, weights):
    cdef Call call = Call()
    cdef fs_attention a = describe_attention(call, problem, saved, READ)
    cdef fs_heads target = call.heads(weights, WRITE, (a.batch, a.heads, a.queries, a.keys))
    with nogil:
        status = fs_attention_weights(&a, target)
    check(status)


def add_scaled(y, x, float factor):
    cdef Call call = Call()
    cdef float *target = call.floats(y, WRITE, (ANY,))
    cdef int64_t count = call.shape[0]
    cdef const float *source = call.floats(x, READ, (count,))
    with nogil:
        fs_add_scaled(target, source, factor, count)


def scale(x, float factor):
    cdef Call call = Call()
    cdef float *target = call.floats(x, WRITE, (ANY,))
    cdef int64_t count = call.shape[0]
    with nogil:
        fs_scale(target, factor, count)


def sum_squares(x):
    cdef Call call = Call()
    cdef const float *source = call.floats(x, READ, (ANY,))
    cdef int64_t count = call.shape[0]
    cdef double total = 0
    with nogil:
        status = fs_sum_squares(source, count, &total)
    check(status)
    return total


def adam_step(param, mean, square, grad, float rate, double beta1, double beta2, float epsilon):
    cdef Call call = Call()
    cdef fs_adam adam = fs_adam(rate, <float>(1 - beta1), <float>(1 - beta2), epsilon)
    cdef float *p = call.floats(param, WRITE, (ANY,))
    cdef int64_t count = call.shape[0]
    cdef const float *g = call.floats(grad, READ, (count,))
    cdef float *m = call.floats(mean, WRITE, (count,))
    cdef float *v = call.floats(square, WRITE, (count,))
    with nogil:
        fs_adam_step(&adam, p, g, m, v, count)
