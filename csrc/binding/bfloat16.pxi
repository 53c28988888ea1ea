cdef uint32_t *bfloat16_words(Call call, words, Access access, int64_t depth) except? NULL:
    """Leaves the number of strips in call.shape[0]."""
    if depth < 0:
        raise ValueError(f"a kernel got a depth of {depth}")
    return <uint32_t *>call.dense(words, access, b"IL", 4, (ANY, fs_bfloat16_lines(depth), FS_STRIP))


def matmul_bfloat16(a, b, c, bias=None, epilogue=None, bint transposed=False):
    """c has whole strips of b's columns. If b is transposed, a has any number of those columns."""
    cdef Matmul call = Matmul.__new__(Matmul)
    cdef fs_matmul_args *p = &call.args
    cdef int64_t stored_depth = b.depth
    p.bfloat16_b.words = bfloat16_words(call, b.words, READ, stored_depth)
    cdef int64_t stored_cols = call.shape[0] * FS_STRIP
    cdef fs_rows inputs = call.rows(a, READ, (ANY, ANY if transposed else stored_depth))
    p.a = fs_matrix(inputs.data, inputs.row, 1)
    p.rows, p.depth = call.shape[0], call.shape[1]
    if transposed and p.depth > stored_cols:
        raise ValueError(f"a kernel got {p.depth} columns for a matrix of {stored_cols}")
    p.cols = stored_depth if transposed else stored_cols
    p.bfloat16_b.lines, p.bfloat16_b.transposed = fs_bfloat16_lines(stored_depth), transposed
    p.c = call.rows(c, WRITE, (p.rows, p.cols))
    p.bias = call.optional_floats(bias, READ, (p.cols,))
    p.alpha = 1
    p.epilogue = describe_epilogue(call, epilogue, p.rows, p.cols)
    call.run_and_note()


def round_to_bfloat16(matrix, words):
    cdef Call call = Call()
    cdef fs_matrix source = call.matrix(matrix, READ, (ANY, ANY))
    cdef int64_t depth = call.shape[0], cols = call.shape[1]
    cdef uint32_t *target = bfloat16_words(call, words, WRITE, depth)
    if call.shape[0] != (cols + FS_STRIP - 1) // FS_STRIP:
        raise ValueError(f"a kernel got {call.shape[0]} strips for {cols} columns")
    with nogil:
        status = fs_round_to_bfloat16(source, depth, cols, target)
    check(status)
