/* Rounds a float matrix into the layout of fs_bfloat16. matmul.c multiplies by it. */
#include "ops/shared.h"

typedef struct {
    const fs_kernels *kernels;
    fs_matrix from;
    int64_t depth, cols, lines;
    uint32_t *words;
} job;

static size_t strip_bytes(const job *j) { return (size_t)(2 * j->lines * FS_STRIP) * sizeof(float); }

static void round_strip(const void *context, int64_t strip, void *scratch) {
    const job *j = context;
    const int64_t first = strip * FS_STRIP;
    const fs_rows floats = {memset(scratch, 0, strip_bytes(j)), FS_STRIP};
    j->kernels->pack(floats, FS_STRIP, 0, fs_matrix_from(j->from, 0, first), j->depth,
                     fs_min(j->cols - first, FS_STRIP));
    float *words = (float *)j->words + strip * j->lines * FS_STRIP;
    for (int64_t line = 0; line < j->lines; line++)
        j->kernels->pair_runs(words + line * FS_STRIP, fs_at(floats, 2 * line, 0), fs_at(floats, 2 * line + 1, 0),
                              FS_STRIP);
}

int64_t fs_bfloat16_lines(int64_t depth) { return fs_round_up(depth, FS_STRIP) / 2; }

fs_status fs_round_to_bfloat16(fs_matrix matrix, int64_t depth, int64_t cols, uint32_t *words) {
    if (depth == 0) return FS_OK;
    const job j = {fs_current_kernels(), matrix, depth, cols, fs_bfloat16_lines(depth), words};
    const int threads = fs_threads_for((double)depth * (double)cols);
    return fs_parallel(round_strip, &j, fs_ceil_div(cols, FS_STRIP), threads, strip_bytes(&j));
}
