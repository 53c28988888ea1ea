/* Looks up rows of an embedding matrix, singly or in bags, and computes the matrix's gradient. */
#include <math.h>
#include <string.h>

#include "ops/shared.h"
#include "simd/control.h"

typedef struct {
    const fs_kernels *kernels;
    fs_bags bags;
    fs_rows vectors; /* (N, width) */
    float *weights;  /* (N, size) */
    int64_t positives;
    double *losses;
    bool clears_all;
    const int64_t *stale; /* otherwise, the rows to clear */
    int64_t stale_count;
} lookup;

static void run_bags(fs_range_task task, lookup l) {
    l.kernels = fs_current_kernels();
    fs_parallel_ranges(task, &l, l.bags.count, (double)l.bags.size * (20 + 0.5 * (double)l.bags.width));
}

/* Returns the ids of bag n, and prefetches the next bag's rows, which may lie anywhere in memory. */
static const int64_t *open_bag(const fs_bags *b, int64_t n) {
    for (int64_t i = (n + 1) * b->size; i < fs_min(n + 2, b->count) * b->size; i++)
        for (int64_t j = 0; j < fs_min(b->width, STREAM_AHEAD / 4); j += FS_LINE_FLOATS)
            prefetch_later(address_of(fs_at(b->matrix, b->ids[i], 0), j));
    return b->ids + n * b->size;
}

static void gather_range(const void *job, int64_t first, int64_t end) {
    const lookup *l = job;
    for (int64_t n = first; n < end; n++)
        memcpy(fs_at(l->vectors, n, 0), fs_at(l->bags.matrix, l->bags.ids[n], 0),
               (size_t)l->bags.width * sizeof(float));
}

void fs_gather(const fs_bags *bags, fs_rows out) { run_bags(gather_range, (lookup){.bags = *bags, .vectors = out}); }

static void sums_range(const void *job, int64_t first, int64_t end) {
    const lookup *l = job;
    const fs_bags *b = &l->bags;
    for (int64_t n = first; n < end; n++) {
        float *out = memset(fs_at(l->vectors, n, 0), 0, (size_t)b->width * sizeof(float));
        l->kernels->add_rows(out, l->weights + n * b->size, b->matrix, open_bag(b, n), b->size, b->width);
    }
}

void fs_bag_sums(const fs_bags *bags, const float *weights, fs_rows out) {
    run_bags(sums_range, (lookup){.bags = *bags, .vectors = out, .weights = (float *)weights});
}

/* Turns one bag's logits into the gradient of their loss, and returns that loss. */
static double sigmoid_losses(float *logits, int64_t count, int64_t positives) {
    double total = 0;
    for (int64_t i = 0; i < count; i++) {
        const float sign = i < positives ? -1.0f : 1.0f, wrongness = sign * logits[i], e = expf(-fabsf(wrongness));
        total += (wrongness > 0 ? wrongness : 0) + log1pf(e);
        logits[i] = sign * (wrongness > 0 ? 1 : e) / (1 + e);
    }
    return total;
}

static void dots_range(const void *job, int64_t first, int64_t end) {
    const lookup *l = job;
    const fs_bags *b = &l->bags;
    for (int64_t n = first; n < end; n++) {
        float *logits = l->weights + n * b->size;
        l->kernels->dot_rows(logits, fs_at(l->vectors, n, 0), b->matrix, open_bag(b, n), b->size, b->width);
        if (l->losses) l->losses[n] = sigmoid_losses(logits, b->size, l->positives);
    }
}

void fs_bag_dots(const fs_bags *bags, fs_rows x, float *dots) {
    run_bags(dots_range, (lookup){.bags = *bags, .vectors = x, .weights = dots});
}

void fs_sampled_loss(const fs_bags *bags, fs_rows x, int64_t positives, float *ddots, double *losses) {
    run_bags(dots_range,
             (lookup){.bags = *bags, .vectors = x, .weights = ddots, .positives = positives, .losses = losses});
}

FS_INLINE bool is_within(int64_t row, int64_t first, int64_t end) {
    return (uint64_t)(row - first) < (uint64_t)(end - first);
}

/* A task owns rows of the matrix and scans all the ids for them, so no two threads add to one row. */
static void scatter_range(const void *job, int64_t first, int64_t end) {
    static const float ONE = 1;
    const lookup *l = job;
    const fs_bags b = l->bags;
    if (l->clears_all) fs_clear_rows(fs_rows_from(b.matrix, first, 0), end - first, b.width);
    for (int64_t i = 0; i < l->stale_count; i++)
        if (is_within(l->stale[i], first, end)) fs_clear_rows(fs_rows_from(b.matrix, l->stale[i], 0), 1, b.width);
    for (int64_t i = 0; i < b.count * b.size; i++)
        if (is_within(b.ids[i], first, end)) /* add_scaled would prefetch what lies past the row */
            l->kernels->add_rows(fs_at(b.matrix, b.ids[i], 0), l->weights ? l->weights + i : &ONE,
                                 fs_rows_from(l->vectors, i / b.size, 0), NULL, 1, b.width);
}

static void run_scatter(lookup l) {
    l.kernels = fs_current_kernels();
    const double uses_per_row = (double)(l.bags.count * l.bags.size) / (double)fs_max(l.bags.matrix_rows, 1);
    fs_parallel_ranges(scatter_range, &l, l.bags.matrix_rows, (double)l.bags.width * (0.2 + 0.5 * uses_per_row));
}

void fs_scatter(const fs_bags *bags, const float *weights, fs_rows x, bool accumulate) {
    run_scatter((lookup){.bags = *bags, .vectors = x, .weights = (float *)weights, .clears_all = !accumulate});
}

void fs_sparse_scatter(const fs_bags *bags, const float *weights, fs_rows x, const int64_t *stale,
                       int64_t stale_count) {
    run_scatter(
        (lookup){.bags = *bags, .vectors = x, .weights = (float *)weights, .stale = stale, .stale_count = stale_count});
}
