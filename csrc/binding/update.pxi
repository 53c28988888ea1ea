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


def adam_step(param, mean, square, grad, float rate, double beta1, double beta2, float epsilon, float kept=1):
    cdef Call call = Call()
    cdef fs_adam adam = fs_adam(rate, <float>(1 - beta1), <float>(1 - beta2), epsilon, kept)
    cdef float *p = call.floats(param, WRITE, (ANY,))
    cdef int64_t count = call.shape[0]
    cdef const float *g = call.floats(grad, READ, (count,))
    cdef float *m = call.floats(mean, WRITE, (count,))
    cdef float *v = call.floats(square, WRITE, (count,))
    with nogil:
        fs_adam_step(&adam, p, g, m, v, count)


def momentum_step(param, velocity, grad, float rate, float momentum, float velocity_gain, float grad_gain):
    cdef Call call = Call()
    cdef fs_momentum rule = fs_momentum(rate, momentum, velocity_gain, grad_gain)
    cdef float *p = call.floats(param, WRITE, (ANY,))
    cdef int64_t count = call.shape[0]
    cdef const float *g = call.floats(grad, READ, (count,))
    cdef float *v = call.floats(velocity, WRITE, (count,))
    with nogil:
        fs_momentum_step(&rule, p, g, v, count)


def rms_step(param, square, grad, float rate, float decay, float gain, float epsilon):
    cdef Call call = Call()
    cdef fs_rms rule = fs_rms(rate, decay, gain, epsilon)
    cdef float *p = call.floats(param, WRITE, (ANY,))
    cdef int64_t count = call.shape[0]
    cdef const float *g = call.floats(grad, READ, (count,))
    cdef float *h = call.floats(square, WRITE, (count,))
    with nogil:
        fs_rms_step(&rule, p, g, h, count)
