/* Dropout, residual and norm, split by rows.
 *
 * In backward, each run of rows sums its own dgamma and dbeta, and the runs are added in order. To keep that order
 * fixed, the number of runs depends only on the shape.
 */
#include <string.h>

#include "runtime/runtime.h"

enum { MOST_RUNS = 64, SHORTEST_RUN = 32 };

typedef struct {
    const fs_kernels *kernels;
    const fs_add_norm *norm;
    fs_rows x, branch, total, out; /* in backward, their gradients */
    int64_t runs;
    fs_rows dgammas, dbetas; /* (runs, width), or data NULL */
} norm_job;

static float *row_of(fs_rows x, int64_t row) { return x.data ? fs_at(x, row, 0) : NULL; }
static double row_cycles(const norm_job *job) { return 80 + 20.0 * (double)(job->norm->width / job->kernels->lanes); }

static void forward_range(const void *context, int64_t first, int64_t end) {
    const norm_job *job = context;
    for (int64_t row = first; row < end; row++)
        job->kernels->add_norm_row(job->norm, row, row_of(job->x, row), row_of(job->branch, row),
                                   row_of(job->total, row), row_of(job->out, row));
}

void fs_add_norm_forward(const fs_add_norm *norm, fs_rows x, fs_rows branch, fs_rows total, fs_rows out) {
    const norm_job job = {fs_current_kernels(), norm, x, branch, total, out, 0, {0}, {0}};
    if (norm->width) fs_parallel_ranges(forward_range, &job, norm->rows, row_cycles(&job));
}

static float *cleared(float *x, int64_t count) { return x ? memset(x, 0, (size_t)count * sizeof(float)) : NULL; }

static void backward_run(const void *context, int64_t run, void *scratch) {
    const norm_job *job = context;
    const fs_add_norm *n = job->norm;
    float *dgamma = cleared(row_of(job->dgammas, run), n->width), *dbeta = cleared(row_of(job->dbetas, run), n->width);
    (void)scratch;
    for (int64_t row = fs_part_start(n->rows, job->runs, run); row < fs_part_start(n->rows, job->runs, run + 1);
         row++) {
        float *dx = row_of(job->x, row);
        job->kernels->add_norm_row_backward(n, row, row_of(job->out, row), row_of(job->total, row), dx, dgamma, dbeta);
        if (job->branch.data) job->kernels->dropout_row(&n->dropout, row, dx, n->width, row_of(job->branch, row));
    }
}

static void add_up_runs(const norm_job *job, fs_rows parts, float *sum) {
    if (!sum) return;
    memcpy(sum, parts.data, (size_t)job->norm->width * sizeof(float));
    for (int64_t run = 1; run < job->runs; run++)
        job->kernels->add_scaled(sum, row_of(parts, run), 1, job->norm->width);
}

fs_status fs_add_norm_backward(const fs_add_norm *norm, fs_rows dout, fs_rows dtotal, fs_rows dx, fs_rows dbranch,
                               float *dgamma, float *dbeta) {
    if (norm->width == 0) return FS_OK;
    const int64_t width = norm->width, runs = fs_max(fs_min(norm->rows / SHORTEST_RUN, MOST_RUNS), 1);
    norm_job job = {fs_current_kernels(), norm, dx, dbranch, dtotal, dout, runs, {0}, {0}};
    const int64_t stride = fs_round_up(2 * width, FS_LINE_FLOATS);
    float *parts = fs_alloc((size_t)(runs * stride) * sizeof(float));
    if (!parts) return FS_NO_MEMORY;
    if (dgamma) job.dgammas = (fs_rows){parts, stride};
    if (dbeta) job.dbetas = (fs_rows){parts + width, stride};
    fs_parallel(backward_run, &job, runs, fs_threads_for((double)norm->rows * row_cycles(&job)), 0);
    add_up_runs(&job, job.dgammas, dgamma);
    add_up_runs(&job, job.dbetas, dbeta);
    fs_free(parts);
    return FS_OK;
}
