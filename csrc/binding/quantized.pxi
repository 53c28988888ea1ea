cdef fs_quantized describe_quantized(Call call, codes) except *:
    cdef fs_quantized q
    q.bits, q.depth = codes.bits, codes.depth
    if q.bits != 4 and q.bits != 8:
        raise ValueError(f"a kernel got codes of {q.bits} bits, not 4 or 8")
    cdef int64_t group = FS_GROUP_OF_4_BITS if q.bits == 4 else FS_GROUP_OF_8_BITS
    q.scales = call.floats(codes.scales, READ, (ANY, ANY, FS_STRIP))
    q.strips, q.groups = call.shape[0], call.shape[1]
    if not 0 <= q.depth <= q.groups * group:
        raise ValueError(f"a kernel got a depth of {q.depth} for {q.groups} groups")
    q.codes = <uint32_t *>call.dense(codes.words, READ, b"IL", 4, (q.strips, q.groups, group * q.bits // 32, FS_STRIP))
    q.levels = <int8_t *>call.dense(codes.levels, READ, b"b", 1, (16,))
    return q


cdef class QuantizedMatmul(Repeatable):
    cdef fs_quantized_matmul_args args

    cdef fs_status kernel(self) noexcept nogil:
        return fs_matmul_quantized(&self.args)


def matmul_quantized(a, b, c, bias=None, epilogue=None):
    cdef QuantizedMatmul call = QuantizedMatmul.__new__(QuantizedMatmul)
    cdef fs_quantized_matmul_args *p = &call.args
    p.b = describe_quantized(call, b)
    p.a = call.rows(a, READ, (ANY, p.b.depth))
    p.rows = call.shape[0]
    cdef int64_t cols = p.b.strips * FS_STRIP
    p.c = call.rows(c, WRITE, (p.rows, cols))
    p.bias = call.optional_floats(bias, READ, (cols,))
    p.epilogue = describe_epilogue(call, epilogue, p.rows, cols)
    call.run_and_note()


def dequantize(codes, out):
    cdef Call call = Call()
    cdef fs_quantized q = describe_quantized(call, codes)
    cdef fs_rows target = call.rows(out, WRITE, (q.depth, q.strips * FS_STRIP))
    with nogil:
        status = fs_dequantize(&q, target)
    check(status)


def transpose_quantized(codes, int64_t first, out):
    cdef Call call = Call()
    cdef fs_transpose_args p
    p.matrix = describe_quantized(call, codes)
    p.first, p.cols = first, out.depth
    if not (0 <= first < FS_STRIP and 0 <= p.cols <= p.matrix.strips * FS_STRIP - first):
        raise ValueError(f"a kernel got {p.cols} columns from column {first}, of {p.matrix.strips} strips")
    cdef int64_t strips = (p.matrix.depth + FS_STRIP - 1) // FS_STRIP
    cdef int64_t groups = (p.cols + FS_GROUP_OF_8_BITS - 1) // FS_GROUP_OF_8_BITS
    p.codes = <uint32_t *>call.dense(out.words, WRITE, b"IL", 4, (strips, groups, FS_GROUP_OF_8_BITS // 4, FS_STRIP))
    p.scales = call.floats(out.scales, WRITE, (strips, groups, FS_STRIP))
    with nogil:
        status = fs_transpose_quantized(&p)
    check(status)
