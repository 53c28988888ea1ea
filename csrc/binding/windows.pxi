cdef enum:
    LARGEST_SLIDE = 1 << 20  # so that no product of two of a window's numbers overflows


cdef fs_slide describe_slide(slide, int64_t length) except *:
    cdef fs_slide s = fs_slide(length, slide.size, slide.stride, slide.padding, 0)
    if min(s.size, s.stride) < 1 or s.padding < 0 or max(s.size, s.stride, s.padding) > LARGEST_SLIDE:
        raise ValueError(f"a kernel got the window {slide}")
    if length + 2 * s.padding < s.size:
        raise ValueError(f"a kernel got a window of {s.size} for a length of {length}")
    s.positions = (length + 2 * s.padding - s.size) // s.stride + 1
    return s


cdef fs_windows describe_windows(Call call, window) except *:
    """Describes the window for the images that `call` took last."""
    cdef Py_ssize_t *shape = call.shape
    return fs_windows(shape[0], shape[3], describe_slide(window.down, shape[1]), describe_slide(window.across, shape[2]))


# These two count in Python's integers, which cannot overflow.
cdef object position_count(const fs_windows *w):
    return <object>w.batch * w.down.positions * w.across.positions


cdef object window_floats(const fs_windows *w):
    return <object>w.channels * w.down.size * w.across.size


def unfold(x, window, int64_t first, rows):
    cdef Call call = Call()
    cdef const float *source = call.floats(x, READ, (ANY, ANY, ANY, ANY))
    cdef fs_windows w = describe_windows(call, window)
    cdef float *target = call.floats(rows, WRITE, (ANY, window_floats(&w)))
    cdef int64_t count = call.shape[0]
    if not 0 <= first <= position_count(&w) - count:
        raise ValueError(f"a kernel was asked for {count} windows from {first} on, but there are {position_count(&w)}")
    with nogil:
        fs_unfold(&w, source, first, count, target)


def fold(rows, window, x):
    cdef Call call = Call()
    cdef float *target = call.floats(x, WRITE, (ANY, ANY, ANY, ANY))
    cdef fs_windows w = describe_windows(call, window)
    cdef const float *source = call.floats(rows, READ, (position_count(&w), window_floats(&w)))
    with nogil:
        fs_fold(&w, source, target)


def max_pool(x, window, out):
    cdef Call call = Call()
    cdef const float *source = call.floats(x, READ, (ANY, ANY, ANY, ANY))
    cdef fs_windows w = describe_windows(call, window)
    cdef float *target = call.floats(out, WRITE, (w.batch, w.down.positions, w.across.positions, w.channels))
    with nogil:
        fs_max_pool(&w, source, target)
