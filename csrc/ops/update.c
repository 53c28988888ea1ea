/* Optimizer steps and gradient norms. All of a model's arrays are one job, which is cut into fixed chunks. */
#include <math.h>
#include <stdlib.h>

#include "runtime/runtime.h"

enum { CHUNK = 4096 }; /* floats; or about as many, in whole rows */
static const double CYCLES_A_FLOAT[] = {
    [FS_DECAY] = 0.3, [FS_DESCENT] = 0.3, [FS_MOMENTUM] = 0.6, [FS_RMS] = 1.8, [FS_ADAM] = 1.8};
static const double SCATTERED_ROW_CYCLES = 300;

typedef struct {
    const fs_kernels *kernels;
    const fs_weight *weights;
    int64_t count;
    double *sums; /* for each chunk */
} list_job;

static int64_t rows_in_chunk(const fs_weight *w) { return fs_max(CHUNK / fs_max(w->width, 1), 1); }

/* Sets each weight's first_chunk, and returns the total number of chunks. */
static int64_t number_chunks(fs_weight *weights, int64_t count) {
    int64_t chunks = 0;
    for (fs_weight *w = weights; w < weights + count; w++) {
        w->first_chunk = chunks;
        chunks += w->rows ? fs_ceil_div(w->row_count, rows_in_chunk(w)) : fs_ceil_div(w->count, CHUNK);
    }
    return chunks;
}

static const fs_weight *owner_of(const list_job *job, int64_t chunk) {
    int64_t low = 0, high = job->count;
    while (high - low > 1) {
        const int64_t middle = (low + high) / 2;
        if (job->weights[middle].first_chunk <= chunk) low = middle;
        else high = middle;
    }
    return &job->weights[low];
}

/* ---- Steps ---- */

static void step(const fs_kernels *k, const fs_weight *w, int64_t at, int64_t count) {
    const fs_rule *r = &w->rule;
    float *param = w->param + at;
    if (r->kind != FS_ADAM && r->kept != 1) k->scale_and_shift(param, param, r->kept, 0, count);
    if (r->kind == FS_DESCENT) k->add_scaled(param, w->grad + at, -r->lr, count);
    if (r->kind == FS_MOMENTUM)
        k->momentum_step(&(fs_momentum){r->lr, r->first, r->second, r->third}, param, w->grad + at, w->mean + at,
                         count);
    if (r->kind == FS_RMS)
        k->rms_step(&(fs_rms){r->lr, r->first, r->second, r->third}, param, w->grad + at, w->mean + at, count);
    if (r->kind == FS_ADAM)
        k->adam_step(&(fs_adam){r->lr, r->first, r->second, r->third, r->kept}, param, w->grad + at, w->mean + at,
                     w->square + at, count);
}

static void step_range(const void *context, int64_t first, int64_t end) {
    const list_job *job = context;
    for (int64_t chunk = first; chunk < end; chunk++) {
        const fs_weight *w = owner_of(job, chunk);
        const int64_t own = chunk - w->first_chunk, rows = rows_in_chunk(w);
        if (!w->rows) step(job->kernels, w, own * CHUNK, fs_min(CHUNK, w->count - own * CHUNK));
        for (int64_t i = own * rows; w->rows && i < fs_min((own + 1) * rows, w->row_count); i++)
            step(job->kernels, w, w->rows[i] * w->width, w->width);
    }
}

static double cycles_of(const fs_weight *weights, int64_t count) {
    double cycles = 0;
    for (const fs_weight *w = weights; w < weights + count; w++) {
        const double each = CYCLES_A_FLOAT[w->rule.kind];
        cycles +=
            w->rows ? (double)w->row_count * (SCATTERED_ROW_CYCLES + each * (double)w->width) : each * (double)w->count;
    }
    return cycles;
}

static void step_together(fs_weight *weights, int64_t count) {
    const list_job job = {fs_current_kernels(), weights, count, NULL};
    const int64_t chunks = number_chunks(weights, count);
    fs_parallel_ranges(step_range, &job, chunks, cycles_of(weights, count) / (double)fs_max(chunks, 1));
}

typedef struct {
    uintptr_t first, end;
} extent;

static int by_address(const void *x, const void *y) {
    const extent *a = x, *b = y;
    return (a->first > b->first) - (a->first < b->first);
}

/* Params can overlap, as when a tied weight is listed twice. */
static bool may_overlap(const fs_weight *weights, int64_t count) {
    extent *extents = fs_alloc((size_t)count * sizeof *extents);
    if (!extents) return true;
    for (int64_t i = 0; i < count; i++)
        extents[i] = (extent){(uintptr_t)weights[i].param,
                              (uintptr_t)weights[i].param + sizeof(float) * (size_t)weights[i].count};
    qsort(extents, (size_t)count, sizeof *extents, by_address);
    bool found = false;
    for (int64_t i = 1; i < count; i++) found |= extents[i].first < extents[i - 1].end;
    fs_free(extents);
    return found;
}

void fs_update(fs_weight *weights, int64_t count) {
    if (count > 1 && fs_threads_for(cycles_of(weights, count)) > 1 && may_overlap(weights, count))
        for (int64_t i = 0; i < count; i++) step_together(&weights[i], 1);
    else step_together(weights, count);
}

/* ---- Norms ---- */

static void sum_squares_range(const void *context, int64_t first, int64_t end) {
    const list_job *job = context;
    for (int64_t chunk = first; chunk < end; chunk++) {
        const fs_weight *w = owner_of(job, chunk);
        const int64_t at = (chunk - w->first_chunk) * CHUNK, count = fs_min(CHUNK, w->count - at);
        const float *x = w->param + at;
        double sum = job->kernels->sum_squares(x, count);
        if (isinf(sum)) { /* too large for float32, which is exactly when clipping matters */
            sum = 0;
            for (int64_t i = 0; i < count; i++) sum += (double)x[i] * x[i];
        }
        job->sums[chunk] = sum;
    }
}

fs_status fs_norms(fs_weight *weights, int64_t count, double *norms) {
    const int64_t chunks = number_chunks(weights, count);
    const list_job job = {fs_current_kernels(), weights, count, fs_alloc((size_t)chunks * sizeof(double))};
    if (!job.sums) return FS_NO_MEMORY;
    fs_parallel_ranges(sum_squares_range, &job, chunks, CYCLES_A_FLOAT[FS_DECAY] * CHUNK);
    for (int64_t i = 0; i < count; i++) {
        double sum = 0;
        for (int64_t j = 0; j < fs_ceil_div(weights[i].count, CHUNK); j++) sum += job.sums[weights[i].first_chunk + j];
        norms[i] = sqrt(sum);
    }
    fs_free(job.sums);
    return FS_OK;
}
