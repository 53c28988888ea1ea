# Converts Python buffers to C pointers.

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
        if self.held == MOST_BUFFERS:
            raise ValueError(f"a kernel got more than {MOST_BUFFERS} arrays")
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

    cdef float *optional_floats(self, array, Access access, tuple shape) except? NULL:
        return NULL if array is None else self.floats(array, access, shape)

    cdef const int64_t *integers(self, array, tuple shape, int64_t low, int64_t end) except? NULL:
        cdef const int64_t *values = <int64_t *>self.dense(array, READ, b"lq", 8, shape)
        check_range(&self.views[self.held - 1], low, end)
        return values

    cdef Py_buffer *take_rows(self, array, Access access, tuple shape) except NULL:
        cdef Py_buffer *view = self.take(array, access, b"f", 4, shape)
        if stride(view, view.ndim - 1) != 1:
            raise ValueError("a kernel got an array whose rows are not contiguous")
        return view

    cdef fs_rows rows(self, array, Access access, tuple shape) except *:
        cdef Py_buffer *view = self.take_rows(array, access, shape)
        return fs_rows(<float *>view.buf, stride(view, 0))

    cdef fs_rows optional_rows(self, array, Access access, tuple shape) except *:
        return fs_rows(NULL, 0) if array is None else self.rows(array, access, shape)

    cdef fs_heads heads(self, array, Access access, tuple shape) except *:
        cdef Py_buffer *view = self.take_rows(array, access, shape)
        return fs_heads(<float *>view.buf, stride(view, 0), stride(view, 1), stride(view, 2))

    cdef fs_matrix matrix(self, array, Access access, tuple shape) except *:
        cdef Py_buffer *view = self.take(array, access, b"f", 4, shape)
        if stride(view, 0) != 1 and stride(view, 1) != 1:
            raise ValueError("a kernel got a matrix with neither rows nor columns contiguous")
        return fs_matrix(<float *>view.buf, stride(view, 0), stride(view, 1))


cdef inline int64_t stride(Py_buffer *view, int axis) noexcept:
    """Returns the stride in elements. A stride that is never used may be anything, and is reported as 1."""
    return view.strides[axis] // view.itemsize if view.shape[axis] > 1 and view.len else 1


cdef inline bint is_flat(Py_buffer *view, char code, char order) noexcept:
    """Returns whether the buffer is aligned, contiguous in that order and of that native type."""
    cdef const char *given = view.format + (view.format[0] in (c"@", c"=", NATIVE_ORDER))
    cdef bint is_aligned = view.len == 0 or <size_t>view.buf % view.itemsize == 0
    return given[0] == code and not given[1] and is_aligned and PyBuffer_IsContiguous(view, order)


cdef inline bint have_one_shape(Py_buffer *one, Py_buffer *other) noexcept:
    cdef bint same = one.ndim == other.ndim
    for axis in range(one.ndim if same else 0):
        same &= one.shape[axis] == other.shape[axis]
    return same


cdef int check_range(Py_buffer *view, int64_t low, int64_t end) except -1:
    cdef const int64_t *values = <int64_t *>view.buf
    for i in range(view.len // 8):
        if not low <= values[i] < end:
            raise IndexError(f"a kernel got {values[i]}, outside {low} to {end - 1}")
    return 0


cdef int check(fs_status status) except -1:
    if status != FS_OK:
        raise MemoryError("cannot allocate a kernel's scratch memory")
    return 0
