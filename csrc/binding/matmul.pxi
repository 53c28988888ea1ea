cdef dict ACTIVATIONS = {"relu": FS_RELU, "gelu": FS_GELU, "gelu_tanh": FS_GELU_TANH, "swish": FS_SWISH}


cdef fs_epilogue describe_epilogue(Call call, epilogue, int64_t rows, int64_t cols) except *:
    cdef fs_epilogue e = fs_epilogue(FS_NO_ACTIVATION, False, fs_rows(NULL, 0), fs_rows(NULL, 0))
    if epilogue is not None:
        activation, backward, slopes, shortcut = epilogue
        e.shortcut = call.optional_rows(shortcut, READ, (rows, cols))
        e.activation, e.backward = ACTIVATIONS[activation], backward
        if backward or slopes is not None:
            e.slopes = call.rows(slopes, READ if backward else WRITE, (rows, cols))
    return e


cdef class Matmul(Repeatable):
    cdef fs_matmul_args args

    cdef fs_status kernel(self) noexcept nogil:
        return fs_matmul(&self.args)


def matmul(a, b, c, bias=None, b_sums=None, float alpha=1, bint accumulate=False, epilogue=None, packed_b=None):
    cdef Matmul call = Matmul.__new__(Matmul)
    cdef fs_matmul_args *p = &call.args
    p.a = call.matrix(a, READ, (ANY, ANY))
    p.rows, p.depth = call.shape[0], call.shape[1]
    p.b = call.matrix(b, READ, (p.depth, ANY))
    p.cols = call.shape[1]
    p.c = call.rows(c, WRITE, (p.rows, p.cols))
    p.bias = call.optional_floats(bias, READ, (p.cols,))
    p.b_sums = call.optional_floats(b_sums, WRITE, (p.cols,))
    p.alpha, p.accumulate = alpha, accumulate
    p.epilogue = describe_epilogue(call, epilogue, p.rows, p.cols)
    p.packed_b = NULL if packed_b is None else call.floats(packed_b, READ, packed_shape(p.depth, p.cols))
    call.run_and_note()


def strip_width():
    return fs_strip_width()


cdef tuple packed_shape(int64_t depth, int64_t cols):
    cdef int64_t width = fs_strip_width()
    return (cols + width - 1) // width, depth, width


def pack(b, strips):
    cdef Call call = Call()
    cdef fs_matrix source = call.matrix(b, READ, (ANY, ANY))
    cdef int64_t depth = call.shape[0], cols = call.shape[1]
    cdef float *target = call.floats(strips, WRITE, packed_shape(depth, cols))
    with nogil:
        fs_pack(source, depth, cols, target)
