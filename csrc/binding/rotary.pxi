cdef class Rotation(Repeatable):
    cdef fs_rotation rotation
    cdef fs_rows x, out

    cdef fs_status kernel(self) noexcept nogil:
        fs_rotate(&self.rotation, self.x, self.out)
        return FS_OK


def rotate(x, cos_sin, positions, bint inverse, out):
    cdef Rotation call = Rotation.__new__(Rotation)
    cdef fs_rotation *r = &call.rotation
    call.x = call.rows(x, READ, (ANY, ANY))
    cdef int64_t rows = call.shape[0], cols = call.shape[1]
    r.cos_sin = call.rows(cos_sin, READ, (ANY, ANY))
    cdef int64_t known_positions = call.shape[0], width = call.shape[1]
    if width % 2 or (cols % width if width else cols):
        raise ValueError(f"a kernel got heads of width {width}, which must be even and divide {cols}")
    r.rows, r.heads, r.half_width, r.inverse = rows, cols // max(width, 1), width // 2, inverse
    r.positions = call.integers(positions, (rows,), 0, known_positions)
    call.out = call.rows(out, WRITE, (rows, cols))
    call.run_and_note()
