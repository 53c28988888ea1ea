# The kernel calls of a decoding step, which a tape can replay without parsing their arrays again.

cdef class Repeatable(Call):
    """A subclass stores its kernel's arguments. Calling it runs the kernel on the buffers' current contents."""

    cdef Py_buffer *indices  # or NULL: the one array whose values say where the kernel reads
    cdef int64_t low, end

    cdef const int64_t *integers(self, array, tuple shape, int64_t low, int64_t end) except? NULL:
        assert self.indices == NULL
        cdef const int64_t *values = Call.integers(self, array, shape, low, end)
        self.indices, self.low, self.end = &self.views[self.held - 1], low, end
        return values

    cdef fs_status kernel(self) noexcept nogil:
        return FS_OK

    cdef int run(self) except -1:
        with nogil:
            status = self.kernel()
        return check(status)

    cdef int run_and_note(self) except -1:
        if tapes and (calls := tapes.get(get_ident())) is not None:
            calls.append((self, ()))
        return self.run()

    def __call__(self):
        global calls_made
        calls_made += 1
        if self.indices:
            check_range(self.indices, self.low, self.end)
        self.run()
