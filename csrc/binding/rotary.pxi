def rotate(x, turns, positions, bint inverse, out):
    if tapes:
        note(rotate, (x, turns, positions, inverse, out))
    cdef Call call = Call()
    cdef fs_rotation r
    cdef fs_rows source = call.rows(x, READ, (ANY, ANY))
    cdef int64_t rows = call.shape[0], cols = call.shape[1]
    r.turns = call.rows(turns, READ, (ANY, ANY))
    cdef int64_t known_positions = call.shape[0], width = call.shape[1]
    if width % 2 or (cols % width if width else cols):
        raise ValueError(f"a kernel got heads of width {width}, which must be even and divide {cols}")
    r.rows, r.heads, r.half_width, r.inverse = rows, cols // max(width, 1), width // 2, inverse
    r.positions = call.integers(positions, (rows,), 0, known_positions)
    cdef fs_rows target = call.rows(out, WRITE, (rows, cols))
    with nogil:
        fs_rotate(&r, source, target)
