cdef fs_bags describe_bags(Call call, matrix, Access access, ids, int64_t size=ANY) except *:
    cdef fs_bags bags
    bags.matrix = call.rows(matrix, access, (ANY, ANY))
    bags.matrix_rows, bags.width = call.shape[0], call.shape[1]
    bags.ids = call.integers(ids, (ANY, size), 0, bags.matrix_rows)
    bags.count, bags.size = call.shape[0], call.shape[1]
    return bags


def gather(matrix, ids, out):
    cdef Call call = Call()
    cdef fs_bags bags = describe_bags(call, matrix, READ, ids, 1)
    cdef fs_rows target = call.rows(out, WRITE, (bags.count, bags.width))
    with nogil:
        fs_gather(&bags, target)


def bag_sums(matrix, ids, weights, out):
    cdef Call call = Call()
    cdef fs_bags bags = describe_bags(call, matrix, READ, ids)
    cdef const float *factors = call.floats(weights, READ, (bags.count, bags.size))
    cdef fs_rows target = call.rows(out, WRITE, (bags.count, bags.width))
    with nogil:
        fs_bag_sums(&bags, factors, target)


def bag_dots(matrix, ids, x, dots):
    cdef Call call = Call()
    cdef fs_bags bags = describe_bags(call, matrix, READ, ids)
    cdef fs_rows source = call.rows(x, READ, (bags.count, bags.width))
    cdef float *target = call.floats(dots, WRITE, (bags.count, bags.size))
    with nogil:
        fs_bag_dots(&bags, source, target)


def sampled_loss(matrix, ids, x, int64_t positives, ddots, losses):
    cdef Call call = Call()
    cdef fs_bags bags = describe_bags(call, matrix, READ, ids)
    cdef fs_rows source = call.rows(x, READ, (bags.count, bags.width))
    cdef float *gradient = call.floats(ddots, WRITE, (bags.count, bags.size))
    cdef double *out = <double *>call.dense(losses, WRITE, b"d", 8, (bags.count,))
    with nogil:
        fs_sampled_loss(&bags, source, positives, gradient, out)


def scatter(matrix, ids, weights, x, bint accumulate=False):
    cdef Call call = Call()
    cdef fs_bags bags = describe_bags(call, matrix, WRITE, ids)
    cdef const float *factors = call.optional_floats(weights, READ, (bags.count, bags.size))
    cdef fs_rows source = call.rows(x, READ, (bags.count, bags.width))
    with nogil:
        fs_scatter(&bags, factors, source, accumulate)


def sparse_scatter(matrix, ids, weights, x, written):
    cdef Call call = Call()
    cdef fs_bags bags = describe_bags(call, matrix, WRITE, ids)
    cdef const float *factors = call.floats(weights, READ, (bags.count, bags.size))
    cdef fs_rows source = call.rows(x, READ, (bags.count, bags.width))
    cdef const int64_t *stale = call.integers(written, (ANY,), 0, bags.matrix_rows)
    cdef int64_t stale_count = call.shape[0]
    with nogil:
        fs_sparse_scatter(&bags, factors, source, stale, stale_count)
