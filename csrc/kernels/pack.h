/* Copies and transposes that put operands into the layout that the matmul reads. */

/* to (cols, rows) = from (rows, cols) transposed, for a block of at most LANES each way. Each
 * written row has `stored` elements, zeros past `rows`. */
FS_INLINE void transpose_block(fs_rows to, fs_rows from, int64_t rows, int64_t cols, int64_t stored) {
    vec block[LANES];
    FS_UNROLLED (i, LANES) block[i] = i < rows ? v_get(fs_at(from, i, 0), cols) : v_set(0);
    v_transpose(block);
    FS_UNROLLED (j, LANES)
        if (j < cols) v_put(fs_at(to, j, 0), block[j], stored);
}

/* to (cols, rows) = from (rows, cols) transposed. If padded, the rows of `to` end in a whole vector. */
static void transpose(fs_rows to, fs_rows from, int64_t rows, int64_t cols, bool padded) {
    for (int64_t i = 0; i < rows; i += LANES) {
        for (int64_t j = 0; j < cols; j += LANES) {
            fs_rows target = fs_rows_from(to, j, i), source = fs_rows_from(from, i, j);
            if (j % FS_LINE_FLOATS == 0)
                FS_UNROLLED (r, LANES) prefetch_later(address_of(source.data, (LANES + r) * from.row));
            if (rows - i >= LANES && cols - j >= LANES) transpose_block(target, source, LANES, LANES, LANES);
            else transpose_block(target, source, rows - i, cols - j, padded ? LANES : rows - i);
        }
    }
}

enum { ROWS_AT_ONCE = 8 }; /* few enough for the hardware prefetcher to follow each */

/* Copies one vector from each of up to ROWS_AT_ONCE rows. */
FS_INLINE void copy_vectors(fs_rows to, fs_rows from, int64_t rows, int64_t left) {
    FS_UNROLLED (i, ROWS_AT_ONCE) {
        if (i >= rows) break;
        prefetch_later(address_of(fs_at(from, i, 0), ROWS_AT_ONCE * from.row));
        v_store(fs_at(to, i, 0), v_get(fs_at(from, i, 0), left));
    }
}

static void pack(fs_rows to, int64_t width, int64_t strip, fs_matrix from, int64_t rows, int64_t cols) {
    if (from.col != 1) {
        for (int64_t j = 0; j < cols; j += width, to.data += strip)
            transpose(to, (fs_rows){from.data + j * from.col, from.col}, fs_min(width, cols - j), rows, true);
        return;
    }
    for (int64_t first = 0; first < rows; first += ROWS_AT_ONCE) {
        const int64_t height = fs_min(ROWS_AT_ONCE, rows - first);
        for (int64_t col = 0, offset = 0; col < cols; col += width, offset += strip) {
            const fs_rows target = fs_rows_from(to, first, offset),
                          source = {from.data + first * from.row + col, from.row};
            FOR_VECTORS(j, left, fs_min(width, cols - col),
                        { copy_vectors(fs_rows_from(target, 0, j), fs_rows_from(source, 0, j), height, left); });
        }
    }
}

/* A plain padded copy: one strip as wide as the matrix. */
FS_INLINE void pack_plain(fs_rows to, fs_matrix from, int64_t rows, int64_t cols) {
    pack(to, cols, 0, from, rows, cols);
}
