/* Dropout, split by rows. Backward is the same call on the gradient, so no mask is stored. */
#include "runtime/runtime.h"

typedef struct {
    const fs_kernels *kernels;
    const fs_dropout *dropout;
    fs_rows x, out;
    int64_t cols;
} dropout_job;

static void drop_range(const void *context, int64_t first, int64_t end) {
    const dropout_job *job = context;
    for (int64_t row = first; row < end; row++)
        job->kernels->dropout_row(job->dropout, row, fs_at(job->x, row, 0), job->cols, fs_at(job->out, row, 0));
}

void fs_apply_dropout(const fs_dropout *dropout, fs_rows x, int64_t rows, int64_t cols, fs_rows out) {
    dropout_job job = {fs_current_kernels(), dropout, x, out, cols};
    fs_parallel_ranges(drop_range, &job, rows, 20 + 8.0 * (double)cols / (double)job.kernels->lanes);
}
