cdef fs_dropout describe_dropout(mask) except *:
    return fs_dropout(0, 0, 1) if mask is None else fs_dropout(mask.key, mask.threshold, mask.scale)


def dropout(x, mask, out):
    cdef Call call = Call()
    cdef fs_dropout d = describe_dropout(mask)
    cdef fs_rows source = call.rows(x, READ, (ANY, ANY))
    cdef int64_t rows = call.shape[0], cols = call.shape[1]
    cdef fs_rows target = call.rows(out, WRITE, (rows, cols))
    with nogil:
        fs_apply_dropout(&d, source, rows, cols, target)


def function_names():
    names = []
    while fs_function_name(len(names)):
        names.append(fs_function_name(len(names)).decode())
    return names


cdef dict FUNCTIONS = {name: index for index, name in enumerate(function_names())}


cdef fs_elementwise describe_elementwise(Call call, function, x, factors) except *:
    cdef fs_elementwise e
    e.function = FUNCTIONS[function]
    e.x = call.rows(x, READ, (ANY, ANY))
    e.rows, e.cols = call.shape[0], call.shape[1]
    e.factors = call.optional_rows(factors, READ, (e.rows, e.cols))
    return e


cdef class Activation(Repeatable):
    cdef fs_elementwise problem
    cdef fs_rows out

    cdef fs_status kernel(self) noexcept nogil:
        fs_activate(&self.problem, self.out)
        return FS_OK


def activate(function, x, factors, out):
    cdef Activation call = Activation.__new__(Activation)
    call.problem = describe_elementwise(call, function, x, factors)
    call.out = call.rows(out, WRITE, (call.problem.rows, call.problem.cols))
    call.run_and_note()


def activate_backward(function, x, factors, dout, dx, dfactors):
    cdef Call call = Call()
    cdef fs_elementwise e = describe_elementwise(call, function, x, factors)
    cdef tuple shape = (e.rows, e.cols)
    cdef fs_rows above = call.rows(dout, READ, shape), into_x = call.rows(dx, WRITE, shape)
    cdef fs_rows into_factors = fs_rows(NULL, 0) if factors is None else call.rows(dfactors, WRITE, shape)
    with nogil:
        fs_activate_backward(&e, above, into_x, into_factors)


def sigmoid(x, out):
    cdef Call call = Call()
    cdef const float *source = call.floats(x, READ, (ANY,))
    cdef int64_t count = call.shape[0]
    cdef float *target = call.floats(out, WRITE, (count,))
    with nogil:
        fs_sigmoid(source, count, target)


def softmax(x, out):
    cdef Call call = Call()
    cdef fs_rows source = call.rows(x, READ, (ANY, ANY))
    cdef int64_t rows = call.shape[0], cols = call.shape[1]
    cdef fs_rows target = call.rows(out, WRITE, (rows, cols))
    with nogil:
        fs_softmax(source, rows, cols, target)


def likeliest(logits, log_probs, ids):
    cdef Call call = Call()
    cdef fs_rows source = call.rows(logits, READ, (ANY, ANY))
    cdef int64_t rows = call.shape[0], classes = call.shape[1]
    cdef float *best = call.floats(log_probs, WRITE, (rows, ANY))
    cdef int64_t count = call.shape[1]
    if not 1 <= count <= classes:
        raise ValueError(f"cannot rank {count} of {classes} classes")
    cdef int64_t *chosen = <int64_t *>call.dense(ids, WRITE, b"lq", 8, (rows, count))
    with nogil:
        fs_likeliest(source, rows, classes, count, best, chosen)


def likeliest_outputs(x, W, b, log_probs, ids):
    cdef Call call = Call()
    cdef fs_output_layer layer
    layer.x = call.rows(x, READ, (ANY, ANY))
    layer.rows, layer.width = call.shape[0], call.shape[1]
    layer.weights = call.matrix(W, READ, (layer.width, ANY))
    layer.classes = call.shape[1]
    layer.bias = call.floats(b, READ, (layer.classes,))
    cdef float *best = call.floats(log_probs, WRITE, (layer.rows, ANY))
    cdef int64_t count = call.shape[1]
    if not 1 <= count <= min(layer.classes, FS_MOST_RANKED):
        raise ValueError(f"cannot rank {count} of {layer.classes} classes")
    cdef int64_t *chosen = <int64_t *>call.dense(ids, WRITE, b"lq", 8, (layer.rows, count))
    with nogil:
        status = fs_likeliest_outputs(&layer, count, best, chosen)
    check(status)
