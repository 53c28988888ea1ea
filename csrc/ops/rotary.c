/* Rotary position embeddings (RoPE), split by rows. */
#include "runtime/runtime.h"

typedef struct {
    const fs_kernels *kernels;
    const fs_rotation *rotation;
    fs_rows x, out;
} rotary_job;

static void rotate_range(const void *context, int64_t first, int64_t end) {
    const rotary_job *job = context;
    const fs_rotation *r = job->rotation;
    for (int64_t row = first; row < end; row++)
        job->kernels->rotate_row(r, fs_at(r->cos_sin, r->positions[row], 0), fs_at(job->x, row, 0),
                                 fs_at(job->out, row, 0));
}

void fs_rotate(const fs_rotation *r, fs_rows x, fs_rows out) {
    const rotary_job job = {fs_current_kernels(), r, x, out};
    const int64_t vectors = r->heads * fs_ceil_div(r->half_width, job.kernels->lanes);
    fs_parallel_ranges(rotate_range, &job, r->rows, 20 + 8.0 * (double)vectors);
}
