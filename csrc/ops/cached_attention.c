/* Attention for decoding. Each row has one query per head, and reads its keys and values from slots of a KV cache. */
#include "ops/shared.h"
#include "simd/control.h"

enum { MOST_TASKS = 256 };

typedef struct {
    const fs_kernels *kernels;
    const fs_cached_attention *attention;
    fs_rows out;
    int64_t tasks, heads_per_key;
} job;

static int64_t keys_of(const int64_t *slots, int64_t steps) {
    int64_t keys = 0;
    while (keys < steps && slots[keys] >= 0) keys++;
    return keys;
}

/* Prefetches one head of the next row. The rows of a beam have most of their slots in common. */
static void fetch_next(const fs_cached_attention *a, const int64_t *slots, int64_t col) {
    for (const int64_t *next = slots + a->steps, *end = next + a->steps; next < end && *next >= 0; next++, slots++) {
        for (int64_t j = col; *next != *slots && j < col + a->width; j += FS_LINE_FLOATS) {
            prefetch_later(address_of(a->cache.data, *next * a->cache.row + j));
            prefetch_later(address_of(a->cache.data, *next * a->cache.row + a->key_heads * a->width + j));
        }
    }
}

/* Computes one head of one row, which has `keys` keys. `weights` is scratch. */
FS_INLINE void attend_head(const job *j, int64_t row, int64_t head, int64_t keys, float *weights) {
    const fs_cached_attention *a = j->attention;
    const fs_distance_bias *bias = &a->distance_bias;
    const int64_t col = head * a->width, key_col = head / j->heads_per_key * a->width;
    const int64_t *slots = a->slots + row * a->steps;
    float *out = memset(fs_at(j->out, row, col), 0, (size_t)a->width * sizeof(float)), max, sum;
    if (row + 1 < a->rows && head % j->heads_per_key == 0) fetch_next(a, slots, key_col);
    if (keys == 0) return;
    j->kernels->dot_rows(weights, fs_at(a->q, row, col), fs_rows_from(a->cache, 0, key_col), slots, keys, a->width);
    j->kernels->scale_and_shift(weights, weights, a->scale, 0, keys);
    if (bias->table.data) j->kernels->add_scaled(weights, fs_at(bias->table, head, bias->reach - keys), 1, keys);
    j->kernels->exponentiate_rows((fs_rows){weights, 0}, 1, keys, &max, &sum, NULL);
    j->kernels->add_rows(out, weights, fs_rows_from(a->cache, 0, a->key_heads * a->width + key_col), slots, keys,
                         a->width);
    j->kernels->scale_and_shift(out, out, sum == 0 ? 0 : 1 / sum, 0, a->width);
}

/* The items run over (R, heads). */
static void attend_run(const void *context, int64_t task, void *scratch) {
    const job *j = context;
    const fs_cached_attention *a = j->attention;
    const int64_t items = a->rows * a->heads, end = fs_part_start(items, j->tasks, task + 1);
    for (int64_t item = fs_part_start(items, j->tasks, task); item < end;) {
        const int64_t row = item / a->heads, keys = keys_of(a->slots + row * a->steps, a->steps);
        for (int64_t head = item % a->heads; head < a->heads && item < end; head++, item++)
            attend_head(j, row, head, keys, scratch);
    }
}

fs_status fs_attend_to_cache(const fs_cached_attention *a, fs_rows out) {
    const job j = {fs_current_kernels(), a, out, fs_min(a->rows * a->heads, MOST_TASKS), a->heads / a->key_heads};
    const double item_cycles = 200 + 4 * (double)a->steps * (double)a->width / (double)j.kernels->lanes;
    return fs_parallel(attend_run, &j, j.tasks, fs_threads_for((double)(a->rows * a->heads) * item_cycles),
                       (size_t)a->steps * sizeof(float));
}
