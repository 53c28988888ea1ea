/* Optimizer steps and the gradient norm, split into fixed chunks. */
#include <math.h>

#include "runtime/runtime.h"

enum { CHUNK = 4096 };
static const double CHUNK_CYCLES = 0.3 * CHUNK;

typedef struct {
    const fs_kernels *kernels;
    int64_t count;
    float *y, *mean, *square;
    const float *x;
    float factor;
    const void *rule; /* the optimizer's settings */
    double *sums;
} update_job;

static void run(fs_range_task task, update_job job, double passes) {
    job.kernels = fs_current_kernels();
    fs_parallel_ranges(task, &job, fs_ceil_div(job.count, CHUNK), passes * CHUNK_CYCLES);
}

static int64_t span(const update_job *job, int64_t first, int64_t end) {
    return fs_min(end * CHUNK, job->count) - first * CHUNK;
}

static void add_scaled_range(const void *context, int64_t first, int64_t end) {
    const update_job *job = context;
    job->kernels->add_scaled(job->y + first * CHUNK, job->x + first * CHUNK, job->factor, span(job, first, end));
}

void fs_add_scaled(float *y, const float *x, float factor, int64_t count) {
    run(add_scaled_range, (update_job){.count = count, .y = y, .x = x, .factor = factor}, 1);
}

static void scale_range(const void *context, int64_t first, int64_t end) {
    const update_job *job = context;
    job->kernels->scale_and_shift(job->y + first * CHUNK, job->y + first * CHUNK, job->factor, 0,
                                  span(job, first, end));
}

void fs_scale(float *x, float factor, int64_t count) {
    run(scale_range, (update_job){.count = count, .y = x, .factor = factor}, 1);
}

static void adam_range(const void *context, int64_t first, int64_t end) {
    const update_job *job = context;
    const int64_t at = first * CHUNK;
    job->kernels->adam_step(job->rule, job->y + at, job->x + at, job->mean + at, job->square + at, span(job, first, end));
}

void fs_adam_step(const fs_adam *adam, float *param, const float *grad, float *mean, float *square, int64_t count) {
    run(adam_range, (update_job){.count = count, .y = param, .x = grad, .mean = mean, .square = square, .rule = adam},
        6);
}

static void momentum_range(const void *context, int64_t first, int64_t end) {
    const update_job *job = context;
    const int64_t at = first * CHUNK;
    job->kernels->momentum_step(job->rule, job->y + at, job->x + at, job->mean + at, span(job, first, end));
}

void fs_momentum_step(const fs_momentum *rule, float *param, const float *grad, float *velocity, int64_t count) {
    run(momentum_range, (update_job){.count = count, .y = param, .x = grad, .mean = velocity, .rule = rule}, 2);
}

static void rms_range(const void *context, int64_t first, int64_t end) {
    const update_job *job = context;
    const int64_t at = first * CHUNK;
    job->kernels->rms_step(job->rule, job->y + at, job->x + at, job->square + at, span(job, first, end));
}

void fs_rms_step(const fs_rms *rule, float *param, const float *grad, float *square, int64_t count) {
    run(rms_range, (update_job){.count = count, .y = param, .x = grad, .square = square, .rule = rule}, 6);
}

static void sum_squares_range(const void *context, int64_t first, int64_t end) {
    const update_job *job = context;
    for (int64_t chunk = first; chunk < end; chunk++) {
        const float *x = job->x + chunk * CHUNK;
        const int64_t count = span(job, chunk, chunk + 1);
        double sum = job->kernels->sum_squares(x, count);
        if (isinf(sum)) { /* too large for float32, which is just when clipping matters */
            sum = 0;
            for (int64_t i = 0; i < count; i++) sum += (double)x[i] * x[i];
        }
        job->sums[chunk] = sum;
    }
}

fs_status fs_sum_squares(const float *x, int64_t count, double *sum) {
    const int64_t chunks = fs_ceil_div(count, CHUNK);
    double *sums = fs_alloc((size_t)chunks * sizeof *sums);
    if (!sums) return FS_NO_MEMORY;
    run(sum_squares_range, (update_job){.count = count, .x = x, .sums = sums}, 1);
    *sum = 0;
    for (int64_t chunk = 0; chunk < chunks; chunk++) *sum += sums[chunk];
    fs_free(sums);
    return FS_OK;
}
