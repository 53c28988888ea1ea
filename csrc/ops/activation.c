/* The sigmoid and the softmax on their own. */
#include "runtime/runtime.h"

typedef struct {
    const fs_kernels *kernels;
    fs_rows x, out;
    int64_t cols;
} activation;

static void sigmoid_range(const void *job, int64_t first, int64_t end) {
    const activation *a = job;
    a->kernels->sigmoid_row(a->out.data + first, a->x.data + first, end - first);
}

void fs_sigmoid(const float *x, int64_t count, float *out) {
    const activation a = {fs_current_kernels(), {(float *)x, 0}, {out, 0}, 0};
    fs_parallel_ranges(sigmoid_range, &a, count, 20.0 / (double)a.kernels->lanes);
}

static void softmax_range(const void *job, int64_t first, int64_t end) {
    const activation *a = job;
    for (int64_t row = first; row < end; row++) {
        const float *x = fs_at(a->x, row, 0);
        float *out = fs_at(a->out, row, 0);
        const float sum = a->kernels->sum_exps(x, a->cols, a->kernels->row_max(x, a->cols), out, (uintptr_t)x);
        a->kernels->scale_and_shift(out, out, 1 / sum, 0, a->cols);
    }
}

void fs_softmax(fs_rows x, int64_t rows, int64_t cols, fs_rows out) {
    const activation a = {fs_current_kernels(), x, out, cols};
    fs_parallel_ranges(softmax_range, &a, rows, 60 + 15.0 * (double)cols / (double)a.kernels->lanes);
}
