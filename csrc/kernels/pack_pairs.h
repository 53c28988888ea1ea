/* Rounds the operands of a matmul to bfloat16 while it packs them.
 *
 * Depths 2p and 2p + 1 share word p, and a lone last depth shares with a zero. The result is laid out like a packed
 * float matrix of half the depth, so the same tiles can multiply it. Its rows end in a whole vector.
 */

FS_INLINE vec up_to(const float *run, int64_t i, int64_t count) {
    return i < count ? v_get(run + i, count - i) : v_set(0);
}

/* The words for 2 LANES depths from p on, where the depth is contiguous. */
FS_INLINE vec pairs_along(const float *run, int64_t p, int64_t depth) {
    if (p + 2 * LANES <= depth) return v_pair_neighbours(v_load(run + p), v_load(run + p + LANES));
    return v_pair_neighbours(up_to(run, p, depth), up_to(run, p + LANES, depth));
}

/* The words for depths p and p + 1 of x (depth, count), in LANES columns from j on. */
FS_INLINE vec pairs_across(fs_rows x, int64_t p, int64_t depth, int64_t j, int64_t count) {
    return v_pair(v_get(fs_at(x, p, j), count - j), p + 1 < depth ? v_get(fs_at(x, p + 1, j), count - j) : v_set(0));
}

FS_INLINE void store_transposed(fs_rows to, vec block[LANES], int64_t rows) {
    v_transpose(block);
    FS_UNROLLED (i, LANES)
        if (i < rows) v_store(fs_at(to, i, 0), block[i]);
}

/* The rows of the strips from this word and this column on. A strip is to.row wide. */
FS_INLINE fs_rows in_strips(fs_rows to, int64_t strip, int64_t word, int64_t col) {
    return fs_rows_from(to, word, col / to.row * strip + col % to.row);
}

static void pair_rows(fs_rows to, fs_matrix a, int64_t rows, int64_t depth) {
    if (a.col == 1) {
        for (int64_t i = 0; i < rows; i++)
            for (int64_t p = 0; p < depth; p += 2 * LANES)
                v_store(fs_at(to, i, p / 2), pairs_along(a.data + i * a.row, p, depth));
        return;
    }
    const fs_rows columns = {a.data, a.col};
    for (int64_t p = 0; p < depth; p += 2 * LANES)
        for (int64_t i = 0; i < rows; i += LANES) {
            vec block[LANES];
            FS_UNROLLED (k, LANES) {
                prefetch_later(address_of(a.data, (p + 2 * LANES + 2 * k) * a.col + i));
                prefetch_later(address_of(a.data, (p + 2 * LANES + 2 * k + 1) * a.col + i));
                block[k] = p + 2 * k < depth ? pairs_across(columns, p + 2 * k, depth, i, rows) : v_set(0);
            }
            store_transposed(fs_rows_from(to, i, p / 2), block, rows - i);
        }
}

static void pair_strips_of_rows(fs_rows to, int64_t strip, fs_rows b, int64_t depth, int64_t cols) {
    enum { DEPTHS_AT_ONCE = 8 }; /* few enough for the hardware prefetcher to follow each */
    for (int64_t first = 0; first < depth; first += DEPTHS_AT_ONCE)
        for (int64_t col = 0, offset = 0; col < cols; col += to.row, offset += strip)
            for (int64_t j = col; j < fs_min(col + to.row, cols); j += LANES)
                FS_UNROLLED (k, DEPTHS_AT_ONCE / 2) {
                    const int64_t p = first + 2 * k;
                    if (p >= depth) break;
                    prefetch_later(address_of(b.data, (p + DEPTHS_AT_ONCE) * b.row + j));
                    prefetch_later(address_of(b.data, (p + DEPTHS_AT_ONCE + 1) * b.row + j));
                    v_store(fs_at(to, p / 2, offset + j - col), pairs_across(b, p, depth, j, cols));
                }
}

static void pair_strips_of_columns(fs_rows to, int64_t strip, fs_rows columns, int64_t depth, int64_t cols) {
    for (int64_t j = 0; j < cols; j += LANES) {
        const fs_rows target = in_strips(to, strip, 0, j);
        for (int64_t p = 0; p < depth; p += 2 * LANES) {
            vec block[LANES];
            FS_UNROLLED (k, LANES) {
                const uintptr_t later = address_of(columns.data, (j + LANES + k) * columns.row + p);
                prefetch_later(later);
                prefetch_later(later + FS_LINE_BYTES);
                block[k] = j + k < cols ? pairs_along(fs_at(columns, j + k, 0), p, depth) : v_set(0);
            }
            store_transposed(fs_rows_from(target, p / 2, 0), block, fs_paired_depth(depth - p));
        }
    }
}

static void pair_strips(fs_rows to, int64_t strip, fs_matrix b, int64_t depth, int64_t cols) {
    if (b.col == 1) pair_strips_of_rows(to, strip, (fs_rows){b.data, b.row}, depth, cols);
    else pair_strips_of_columns(to, strip, (fs_rows){b.data, b.col}, depth, cols);
}

/* ---- A matrix that is stored in bfloat16 ---- */

/* Its words are already the right pairs. */
static void copy_stored(fs_rows to, int64_t strip, const fs_bfloat16 *b, int64_t depth, int64_t cols) {
    for (int64_t j = 0; j < cols; j += LANES) {
        const float *words = fs_words_at(b, b->first_row, b->first_col + j);
        const fs_rows target = in_strips(to, strip, 0, j);
        for (int64_t word = 0; word < fs_paired_depth(depth); word++) {
            prefetch_later(address_of(words, word * FS_STRIP + 2 * STREAM_AHEAD));
            v_store(fs_at(target, word, 0), v_load(words + word * FS_STRIP));
        }
    }
}

/* The block's depth runs along the stored columns, so the pairs are taken apart and formed again. */
static void pair_stored_transposed(fs_rows to, int64_t strip, const fs_bfloat16 *b, int64_t depth, int64_t cols) {
    const uintptr_t two_strips = bytes_of(2 * b->lines * FS_STRIP);
    for (int64_t p = 0; p < depth; p += 2 * LANES) {
        const int64_t last = p + LANES < depth ? p + LANES : p; /* where the second vector begins, if there is one */
        for (int64_t j = 0; j < cols; j += LANES) {
            const float *low = fs_words_at(b, b->first_col + j, b->first_row + p);
            const float *high = fs_words_at(b, b->first_col + j, b->first_row + last);
            vec block[LANES];
            FS_UNROLLED (k, LANES) {
                const vec x = v_load(low + k / 2 * FS_STRIP), y = last > p ? v_load(high + k / 2 * FS_STRIP) : v_set(0);
                prefetch_later(address_of(k % 2 ? high : low, k / 2 * FS_STRIP) + two_strips);
                block[k] = (LANES == 1 ? b->first_col + j : k) % 2
                               ? v_pair_neighbours(second_of_pairs(x), second_of_pairs(y))
                               : v_pair_neighbours(first_of_pairs(x), first_of_pairs(y));
            }
            store_transposed(in_strips(to, strip, p / 2, j), block, fs_paired_depth(depth - p));
        }
    }
}

static void pack_bfloat16(float *strips, int64_t strip, const fs_bfloat16 *b, int64_t depth, int64_t cols) {
    const fs_rows to = {strips, STRIP_WIDTH};
    if (b->transposed) pair_stored_transposed(to, strip, b, depth, cols);
    else copy_stored(to, strip, b, depth, cols);
}
