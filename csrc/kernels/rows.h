/* Combines one vector with some rows of a matrix: the rows in ids or, if ids is NULL, the first ones. */

enum { DOTS_AT_ONCE = 4 };

FS_INLINE const float *picked_row(fs_rows matrix, const int64_t *ids, int64_t i) {
    return fs_at(matrix, ids ? ids[i] : i, 0);
}

/* out[i] = x . row i */
static void dot_rows(float *out, const float *x, fs_rows matrix, const int64_t *ids, int64_t count, int64_t width) {
    for (int64_t first = 0; first < count; first += DOTS_AT_ONCE) {
        const float *rows[DOTS_AT_ONCE]; /* past the end, the last row is repeated */
        vec sums[DOTS_AT_ONCE];
        FS_UNROLLED (j, DOTS_AT_ONCE) {
            rows[j] = picked_row(matrix, ids, fs_min(first + j, count - 1));
            sums[j] = v_set(0);
        }
        for (int64_t p = 0; p < width; p += LANES) {
            const vec factor = v_get(x + p, width - p);
            FS_UNROLLED (j, DOTS_AT_ONCE) sums[j] = v_fma(factor, v_get(rows[j] + p, width - p), sums[j]);
        }
        FS_UNROLLED (j, DOTS_AT_ONCE)
            if (first + j < count) out[first + j] = v_sum_lanes(sums[j]);
    }
}

/* out += the sum of weights[i] * row i */
static void add_rows(float *out, const float *weights, fs_rows matrix, const int64_t *ids, int64_t count,
                     int64_t width) {
    enum { VECTORS = 4 };
    int64_t p = 0;
    for (; p + VECTORS * LANES <= width; p += VECTORS * LANES) {
        vec sums[VECTORS];
        FS_UNROLLED (j, VECTORS) sums[j] = v_load(out + p + j * LANES);
        for (int64_t i = 0; i < count; i++) {
            const float *row = picked_row(matrix, ids, i) + p;
            FS_UNROLLED (j, VECTORS) sums[j] = v_fma(v_set(weights[i]), v_load(row + j * LANES), sums[j]);
        }
        FS_UNROLLED (j, VECTORS) v_store(out + p + j * LANES, sums[j]);
    }
    for (; p < width; p += LANES) {
        vec sum = v_get(out + p, width - p);
        for (int64_t i = 0; i < count; i++)
            sum = v_fma(v_set(weights[i]), v_get(picked_row(matrix, ids, i) + p, width - p), sum);
        v_put(out + p, sum, width - p);
    }
}

/* Takes the elementwise maximum. A NaN in either input propagates. */
static void keep_greater(float *greatest, const float *x, int64_t count) {
    FOR_VECTORS(i, left, count, {
        const vec before = v_get(greatest + i, left);
        v_put(greatest + i, v_select(v_equal(before, before), v_max(before, v_get(x + i, left)), before), left);
    });
}
