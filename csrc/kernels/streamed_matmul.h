/* The matmul for a few rows of a, where reading b dominates the time.
 *
 * Memory is fastest for a single stream that is prefetched a page ahead, so both kernels read b in storage order.
 */

enum { FLOATS_AHEAD = 1024, DOT_CHAINS = 4 };

FS_INLINE vec streamed(const float *row, int64_t offset, int64_t left, int64_t ahead) {
    if (LANES % FS_LINE_FLOATS == 0 || offset % FS_LINE_FLOATS == 0) prefetch_later(address_of(row, offset + ahead));
    return v_get(row + offset, left);
}

FS_INLINE float streamed_dot(const float *a, const float *column, int64_t depth) {
    vec sums[DOT_CHAINS];
    int64_t p = 0;
    FS_UNROLLED (j, DOT_CHAINS) sums[j] = v_set(0);
    for (; p + DOT_CHAINS * LANES <= depth; p += DOT_CHAINS * LANES)
        FS_UNROLLED (j, DOT_CHAINS)
            sums[j] = v_fma(v_load(a + p + j * LANES), streamed(column + p, j * LANES, LANES, FLOATS_AHEAD), sums[j]);
    FOR_VECTORS(q, left, depth - p,
                { sums[0] = v_fma(v_get(a + p + q, left), streamed(column + p, q, left, FLOATS_AHEAD), sums[0]); });
    return v_sum_lanes(v_add(v_add(sums[0], sums[1]), v_add(sums[2], sums[3])));
}

static void multiply_by_dots(const fs_block *block) {
    for (int64_t j = 0; j < block->cols; j++)
        for (int64_t i = 0; i < block->rows; i++) {
            const float dot = streamed_dot(block->a.data + i * block->a.row, fs_at(block->b, j, 0), block->depth);
            *fs_at(block->c, i, j) = block->alpha * dot + (block->addend.data ? *fs_at(block->addend, i, j) : 0);
        }
}

/* Adds each row of b into c, which stays in cache. The depth is at least 1. */
static void multiply_by_rows(const fs_block *block) {
    /* The rest of a split row belongs to another task, so a partial row prefetches down its own columns. */
    const bool is_whole = block->b.row == block->cols;
    const int64_t ahead = is_whole ? FLOATS_AHEAD : fs_ceil_div(FLOATS_AHEAD, fs_max(block->cols, 1)) * block->b.row;
    for (int64_t p = 0; p < block->depth; p++)
        for (int64_t i = 0; i < block->rows; i++) {
            float *c = fs_at(block->c, i, 0);
            const float *b = fs_at(block->b, p, 0);
            const float *base = p ? c : block->addend.data ? fs_at(block->addend, i, 0) : NULL;
            const vec factor = v_set(block->alpha * block->a.data[i * block->a.row + p * block->a.col]);
            FOR_VECTORS(j, left, block->cols, {
                v_put(c + j, v_fma(factor, streamed(b, j, left, ahead), base ? v_get(base + j, left) : v_set(0)), left);
            });
        }
}
