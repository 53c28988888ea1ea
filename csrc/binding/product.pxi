def matmul(a, b, c, bias=None, b_sums=None, float alpha=1, bint accumulate=False):
    cdef Call call = Call()
    cdef fs_product p
    p.a = call.matrix(a, READ, (ANY, ANY))
    p.rows, p.depth = call.shape[0], call.shape[1]
    p.b = call.matrix(b, READ, (p.depth, ANY))
    p.cols = call.shape[1]
    p.c = call.rows(c, WRITE, (p.rows, p.cols))
    p.bias = call.optional_floats(bias, READ, (p.cols,))
    p.b_sums = call.optional_floats(b_sums, WRITE, (p.cols,))
    p.alpha, p.accumulate = alpha, accumulate
    with nogil:
        status = fs_matmul(&p)
    check(status)
