/* Attention for decoding. Each row has one query per head, and reads its keys and values from slots of a KV cache.
 *
 * An item is one span of FS_CACHE_SPAN keys of one key head, with all the query heads that share it. So even a single
 * long sequence has work for every thread. Each span has its own softmax, and the spans are merged in order.
 */
#include "ops/shared.h"

enum { MOST_TASKS = 64, SPAN_MAX = 0, SPAN_SUM, SPAN_STATS };

typedef struct {
    const fs_kernels *kernels;
    const fs_cached_attention *attention;
    fs_rows out;
    int64_t heads_per_key, spans, items, tasks;
    int64_t *keys;  /* (R): how many each row has */
    float *partial; /* (R, heads, spans, SPAN_STATS + width), if there are several spans */
} job;

typedef struct {
    int64_t key_head, row, first_key, keys;
} item;

/* The items run over (key_heads, R, spans), because the rows of a beam have most of their slots in common. */
static item item_at(const job *j, int64_t index) {
    const int64_t row = index / j->spans % j->attention->rows, first_key = index % j->spans * FS_CACHE_SPAN;
    const int64_t keys = fs_max(fs_min(j->keys[row] - first_key, FS_CACHE_SPAN), 0);
    return (item){index / j->spans / j->attention->rows, row, first_key, keys};
}

static fs_rows cached_head(const fs_kv_cache *cache, int64_t head) {
    return (fs_rows){cache->data + head * cache->head, cache->row};
}

static fs_rows partial_results(const job *j, int64_t row, int64_t head) {
    const int64_t width = SPAN_STATS + j->attention->cache.width;
    return (fs_rows){j->partial + (row * j->attention->heads + head) * j->spans * width, width};
}

static float inverse_of(float sum) { return sum == 0 ? 0 : 1 / sum; }

/* Attends with the span's query heads, which begin at `head`. */
static void attend_span(const job *j, item at, int64_t head, const fs_cache_span *span) {
    const fs_distance_bias *bias = &j->attention->distance_bias;
    const fs_rows weights = {span->weights, FS_CACHE_SPAN};
    float maxima[FS_HEADS_AT_ONCE], sums[FS_HEADS_AT_ONCE];
    j->kernels->score_span(span);
    for (int64_t h = 0; h < span->heads && bias->table.data && at.keys; h++) {
        const float *terms = fs_at(bias->table, head + h, bias->reach - j->keys[at.row] + at.first_key);
        j->kernels->add_scaled(fs_at(weights, h, 0), terms, 1, at.keys);
    }
    j->kernels->exponentiate_rows(weights, span->heads, at.keys, maxima, sums, NULL);

    if (j->spans == 1) {
        const fs_rows out = {fs_at(j->out, at.row, head * span->width), span->width};
        j->kernels->mix_span(span, out);
        for (int64_t h = 0; h < span->heads; h++)
            j->kernels->scale_and_shift(fs_at(out, h, 0), fs_at(out, h, 0), inverse_of(sums[h]), 0, span->width);
        return;
    }
    const fs_rows by_span = partial_results(j, at.row, head);
    const fs_rows by_head = {fs_at(by_span, at.first_key / FS_CACHE_SPAN, 0), j->spans * by_span.row};
    j->kernels->mix_span(span, fs_rows_from(by_head, 0, SPAN_STATS));
    for (int64_t h = 0; h < span->heads; h++) {
        *fs_at(by_head, h, SPAN_MAX) = maxima[h];
        *fs_at(by_head, h, SPAN_SUM) = sums[h];
    }
}

static void attend_items(const void *context, int64_t task, void *scratch) {
    const job *j = context;
    const fs_cached_attention *a = j->attention;
    const int64_t first = fs_part_start(j->items, j->tasks, task), end = fs_part_start(j->items, j->tasks, task + 1);
    item next = item_at(j, first);
    for (int64_t index = first; index < end; index++) {
        const item at = next;
        next = item_at(j, fs_min(index + 1, j->items - 1));
        if (at.keys == 0 && at.first_key > 0) continue;
        fs_cache_span span = {.width = a->cache.width,
                              .paired = a->cache.bfloat16,
                              .scale = a->scale,
                              .keys = cached_head(&a->cache, at.key_head),
                              .values = cached_head(&a->cache, a->cache.key_heads + at.key_head),
                              .slots = a->slots + at.row * a->steps + at.first_key,
                              .count = at.keys,
                              .next_keys = cached_head(&a->cache, next.key_head),
                              .next_slots = a->slots + next.row * a->steps + next.first_key,
                              .next_count = next.keys,
                              .weights = scratch};
        for (int64_t done = 0; done < j->heads_per_key; done += span.heads) {
            const int64_t head = at.key_head * j->heads_per_key + done;
            span.heads = fs_min(j->heads_per_key - done, FS_HEADS_AT_ONCE);
            span.q = fs_at(a->q, at.row, head * span.width);
            attend_span(j, at, head, &span);
        }
    }
}

/* The tasks run over (R, heads). Each span is weighted by exp(its maximum - the greatest maximum). */
static void merge_spans(const void *context, int64_t task, void *scratch) {
    const job *j = context;
    const int64_t row = task / j->attention->heads, head = task % j->attention->heads;
    const int64_t width = j->attention->cache.width, spans = fs_ceil_div(j->keys[row], FS_CACHE_SPAN);
    const fs_rows by_span = partial_results(j, row, head);
    float *factors = scratch, *out = memset(fs_at(j->out, row, head * width), 0, (size_t)width * sizeof(float));
    float max, unused, sum = 0;
    for (int64_t s = 0; s < spans; s++) factors[s] = *fs_at(by_span, s, SPAN_MAX);
    j->kernels->exponentiate_rows((fs_rows){factors, 0}, 1, spans, &max, &unused, NULL);
    for (int64_t s = 0; s < spans; s++) sum += factors[s] * *fs_at(by_span, s, SPAN_SUM);
    j->kernels->add_rows(out, factors, fs_rows_from(by_span, 0, SPAN_STATS), NULL, spans, width);
    j->kernels->scale_and_shift(out, out, inverse_of(sum), 0, width);
}

fs_status fs_attend_to_cache(const fs_cached_attention *a, fs_rows out) {
    const int64_t width = a->cache.width, queries = a->rows * a->heads;
    if (queries * width == 0) return FS_OK;
    job j = {.kernels = fs_current_kernels(), .attention = a, .out = out, .spans = 1};
    j.heads_per_key = a->heads / a->cache.key_heads;
    if (!(j.keys = fs_alloc((size_t)a->rows * sizeof *j.keys))) return FS_NO_MEMORY;
    double total_keys = 0;
    for (int64_t row = 0; row < a->rows; row++) {
        int64_t keys = 0;
        while (keys < a->steps && a->slots[row * a->steps + keys] >= 0) keys++;
        j.keys[row] = keys;
        j.spans = fs_max(j.spans, fs_ceil_div(keys, FS_CACHE_SPAN));
        total_keys += (double)keys;
    }
    j.items = a->cache.key_heads * a->rows * j.spans;
    j.tasks = fs_min(j.items, MOST_TASKS);

    fs_status status = FS_NO_MEMORY;
    if (j.spans > 1) j.partial = fs_alloc((size_t)(queries * j.spans * (SPAN_STATS + width)) * sizeof(float));
    if (j.spans == 1 || j.partial) {
        const double vectors = (double)(a->heads * width) / (double)j.kernels->lanes;
        const int threads = fs_threads_for(200 * (double)queries + 4 * vectors * total_keys);
        status = fs_parallel(attend_items, &j, j.tasks, threads, FS_HEADS_AT_ONCE * FS_CACHE_SPAN * sizeof(float));
    }
    if (j.partial && status == FS_OK) {
        const int threads = fs_threads_for((double)(queries * (200 + 20 * j.spans)));
        status = fs_parallel(merge_spans, &j, queries, threads, (size_t)j.spans * sizeof(float));
    }
    fs_free(j.partial);
    fs_free(j.keys);
    return status;
}

typedef struct {
    const fs_kernels *kernels;
    const fs_kv_cache *cache;
    const int64_t *slots;
    fs_rows kv;
} copy_job;

static void store_rows(const void *context, int64_t first, int64_t end) {
    const copy_job *j = context;
    const int64_t width = j->cache->width;
    for (int64_t row = first; row < end; row++)
        for (int64_t head = 0; head < 2 * j->cache->key_heads; head++) {
            float *to = fs_at(cached_head(j->cache, head), j->slots[row], 0);
            const float *from = fs_at(j->kv, row, head * width);
            if (j->cache->bfloat16) j->kernels->pair_runs(to, from, from + width / 2, width / 2);
            else memcpy(to, from, (size_t)width * sizeof(float));
        }
}

void fs_store_in_cache(const fs_kv_cache *cache, const int64_t *slots, fs_rows kv, int64_t rows) {
    const copy_job j = {fs_current_kernels(), cache, slots, kv};
    fs_parallel_ranges(store_rows, &j, rows, (double)(cache->key_heads * cache->width));
}

static void read_rows(const void *context, int64_t first, int64_t end) {
    const copy_job *j = context;
    const int64_t width = j->cache->width;
    for (int64_t row = first; row < end; row++)
        for (int64_t head = 0; head < 2 * j->cache->key_heads; head++) {
            const float *from = fs_at(cached_head(j->cache, head), j->slots[row], 0);
            float *to = fs_at(j->kv, row, head * width);
            if (j->cache->bfloat16) j->kernels->split_pairs(to, to + width / 2, from, width / 2);
            else memcpy(to, from, (size_t)width * sizeof(float));
        }
}

void fs_read_from_cache(const fs_kv_cache *cache, const int64_t *slots, fs_rows kv, int64_t rows) {
    const copy_job j = {fs_current_kernels(), cache, slots, kv};
    fs_parallel_ranges(read_rows, &j, rows, (double)(cache->key_heads * cache->width));
}
