cdef fs_loss describe_loss(Call call, logits, Access access, labels, float smoothing) except *:
    cdef fs_loss loss
    loss.logits = call.rows(logits, access, (ANY, ANY))
    loss.rows, loss.classes = call.shape[0], call.shape[1]
    loss.labels = call.integers(labels, (loss.rows,), -1, loss.classes)
    loss.smoothing = smoothing
    loss.stats = NULL
    return loss


def loss_forward(logits, labels, float smoothing, stats, losses):
    """Returns the number of labels that are not ignored."""
    cdef Call call = Call()
    cdef fs_loss loss = describe_loss(call, logits, READ, labels, smoothing)
    loss.stats = <fs_softmax_stats *>call.floats(stats, WRITE, (loss.rows, 2))
    cdef double *out = <double *>call.dense(losses, WRITE, b"d", 8, (loss.rows,))
    with nogil:
        fs_loss_forward(&loss, out)
    cdef int64_t counted = 0
    for row in range(loss.rows):
        counted += loss.labels[row] >= 0
    return counted


def loss_backward(logits, labels, float smoothing, stats, float weight, gradient):
    cdef Call call = Call()
    cdef fs_loss loss = describe_loss(call, logits, READ, labels, smoothing)
    loss.stats = <fs_softmax_stats *>call.floats(stats, READ, (loss.rows, 2))
    cdef fs_rows out = call.rows(gradient, WRITE, (loss.rows, loss.classes))
    with nogil:
        fs_loss_backward(&loss, weight, out)


def loss_in_place(logits, labels, float smoothing, losses):
    cdef Call call = Call()
    cdef fs_loss loss = describe_loss(call, logits, WRITE, labels, smoothing)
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
    loss.labels = call.integers(problem.labels, (loss.rows,), 0, loss.classes)
    loss.smoothing = problem.smoothing
    cdef int64_t tiles = (loss.classes + FS_CLASS_TILE - 1) // FS_CLASS_TILE
    loss.exps = call.floats(exps, access, (tiles, loss.rows, FS_CLASS_TILE))
    loss.factors = call.floats(factors, access, (tiles, loss.rows))
    return loss


def tiled_loss_forward(problem, exps, factors, losses):
    cdef Call call = Call()
    cdef fs_tiled_loss loss = describe_tiled_loss(call, problem, exps, factors, WRITE)
    cdef const float *bias = call.optional_floats(problem.b, READ, (loss.classes,))
    cdef double *out = <double *>call.dense(losses, WRITE, b"d", 8, (loss.rows,))
    with nogil:
        status = fs_tiled_loss_forward(&loss, bias, out)
    check(status)


def tiled_loss_backward(problem, exps, factors, float weight, bint accumulate, dx, dW, db):
    cdef Call call = Call()
    cdef fs_tiled_loss loss = describe_tiled_loss(call, problem, exps, factors, READ)
    cdef fs_rows into_x = call.rows(dx, WRITE, (loss.rows, loss.width))
    cdef fs_matrix into_weights = fs_matrix(NULL, 0, 0)
    if dW is not None:
        into_weights = call.matrix(dW, WRITE, (loss.width, loss.classes))
    cdef float *into_bias = call.optional_floats(db, WRITE, (loss.classes,))
    with nogil:
        status = fs_tiled_loss_backward(&loss, weight, accumulate, into_x, into_weights, into_bias)
    check(status)
