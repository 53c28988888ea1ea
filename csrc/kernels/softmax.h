/* Passes over one row of logits or attention scores. */

/* Long sums are accumulated in double, a run at a time, so their error does not grow with the row. */
enum { SUM_RUN = 128 * LANES, MAX_CHAINS = 4 };

static inline float row_max(const float *x, int64_t count) {
    vec chains[MAX_CHAINS];
    FS_UNROLLED (j, MAX_CHAINS) chains[j] = v_set(-FLT_MAX); /* so that -inf - max is not NaN */
    for (; count >= MAX_CHAINS * LANES; x += MAX_CHAINS * LANES, count -= MAX_CHAINS * LANES)
        FS_UNROLLED (j, MAX_CHAINS) chains[j] = v_max(chains[j], v_load(x + j * LANES));
    FOR_VECTORS(i, left, count, { chains[0] = v_max(chains[0], v_fill_tail(v_get(x + i, left), left, -INFINITY)); });
    FS_UNROLLED (j, MAX_CHAINS - 1) chains[0] = v_max(chains[0], chains[j + 1]);
    return v_max_lanes(chains[0]);
}

/* Returns the sum of exp(x - max). The terms are also written to exps, which may be x or NULL. */
static inline float sum_exps(const float *x, int64_t count, float max, float *exps, uintptr_t next) {
    double total = 0;
    for (int64_t run = 0; run < count; run += SUM_RUN) {
        vec sum = v_set(0);
        FOR_VECTORS(i, left, fs_min(SUM_RUN, count - run), {
            prefetch_later(next + bytes_of(run + i));
            vec e = v_exp(v_sub(v_get(x + run + i, left), v_set(max)));
            if (exps) v_put(exps + run + i, e, left);
            sum = v_add(sum, v_fill_tail(e, left, 0));
        });
        total += v_sum_lanes(sum);
    }
    return (float)total;
}

/* out = exp(x - max) * factor + offset */
static void softmax_gradient(float *out, const float *x, int64_t count, float max, float factor, float offset) {
    FOR_VECTORS(i, left, count, {
        prefetch_later(address_of(x, i + STREAM_AHEAD));
        prefetch_later(address_of(out, i + STREAM_AHEAD));
        vec e = v_exp(v_sub(v_get(x + i, left), v_set(max)));
        v_put(out + i, v_fma(e, v_set(factor), v_set(offset)), left);
    });
}

/* Returns the sum of max - x. */
static double sum_below(const float *x, int64_t count, float max) {
    double total = 0;
    for (int64_t run = 0; run < count; run += SUM_RUN) {
        vec sum = v_set(0);
        FOR_VECTORS(i, left, fs_min(SUM_RUN, count - run),
                    { sum = v_add(sum, v_fill_tail(v_sub(v_set(max), v_get(x + run + i, left)), left, 0)); });
        total += v_sum_lanes(sum);
    }
    return total;
}

/* x = exp(x - max) for many short rows, and each row's max, sum and, unless NULL, sum of max - x.
 * All the maxima come first, so that no row waits for its own. */
static void exponentiate_rows(fs_rows x, int64_t rows, int64_t cols, float *maxima, float *sums, float *spreads) {
    for (int64_t row = 0; row < rows; row++) maxima[row] = row_max(fs_at(x, row, 0), cols);
    for (int64_t row = 0; row < rows && spreads; row++)
        spreads[row] = (float)sum_below(fs_at(x, row, 0), cols, maxima[row]);
    for (int64_t row = 0; row < rows; row++) {
        float *scores = fs_at(x, row, 0);
        sums[row] = sum_exps(scores, cols, maxima[row], scores, (uintptr_t)scores);
    }
}

/* Adds bias[j] to row j of x, whose rows end in whole vectors. Each FS_COLUMN_RUN rows give a row of run_maxima.
 * Updates each column's running maximum, and its running sum of exp(x - max). */
static void fold_columns(fs_rows x, int64_t rows, int64_t cols, const float *bias, fs_rows run_maxima, float *maxima,
                         float *sums) {
    for (int64_t i = 0; i < cols; i += LANES) {
        const vec old_max = v_load(maxima + i);
        vec max = old_max, sum = v_set(0);
        for (int64_t run = 0, j = 0; j < rows; run++) {
            vec run_max = v_set(-INFINITY);
            for (const int64_t end = fs_min(j + FS_COLUMN_RUN, rows); j < end; j++) {
                const vec score = v_add(v_load(fs_at(x, j, i)), v_set(bias[j]));
                v_store(fs_at(x, j, i), score);
                run_max = v_max(run_max, score);
            }
            v_store(fs_at(run_maxima, run, i), run_max);
            max = v_max(max, run_max);
        }
        for (int64_t j = 0; j < rows; j++) sum = v_add(sum, v_exp(v_sub(v_load(fs_at(x, j, i)), max)));
        v_store(maxima + i, max);
        v_store(sums + i, v_fma(v_load(sums + i), v_exp(v_sub(old_max, max)), sum));
    }
}
