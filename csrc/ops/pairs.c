/* Operands for bfloat16 matmuls.
 *
 * Index p of the depth shares a word with index p + half. An index that has no partner shares with a zero.
 * The result is a matrix of half the depth with the original's layout, so the code that packs and tiles floats works on
 * it unchanged.
 */
#include "ops/shared.h"

typedef struct {
    const fs_kernels *kernels;
    fs_matrix to, from;
    int64_t rows, depth, half;
} pairing;

void fs_pair_along_rows(const fs_kernels *kernels, fs_rows to, fs_rows from, int64_t rows, int64_t depth,
                        int64_t half) {
    const int64_t whole = depth - half;
    for (int64_t i = 0; i < rows; i++) {
        kernels->pair_row(fs_at(to, i, 0), fs_at(from, i, 0), fs_at(from, i, half), whole);
        if (whole < half) kernels->pair_row(fs_at(to, i, whole), fs_at(from, i, whole), NULL, half - whole);
    }
}

static void pair_rows(const void *job, int64_t first, int64_t end) {
    const pairing *p = job;
    const fs_rows to = {p->to.data, p->to.row}, from = {p->from.data, p->from.row};
    fs_pair_along_rows(p->kernels, fs_rows_from(to, first, 0), fs_rows_from(from, first, 0), end - first, p->depth,
                       p->half);
}

static void pair_columns(const void *job, int64_t first, int64_t end) {
    const pairing *p = job;
    for (int64_t j = first, partner = first + p->half; j < end; j++, partner++)
        p->kernels->pair_row(fs_matrix_from(p->to, 0, j).data, fs_matrix_from(p->from, 0, j).data,
                             partner < p->depth ? fs_matrix_from(p->from, 0, partner).data : NULL, p->rows);
}

fs_matrix fs_paired(const fs_kernels *kernels, fs_matrix x, int64_t rows, int64_t depth, int64_t half) {
    const int64_t lines = x.col == 1 ? rows : half;
    const int64_t stride = fs_spread_row(x.col == 1 ? half : rows);
    const fs_matrix to = {fs_alloc((size_t)(lines * stride) * sizeof(float)), stride, 1};
    const pairing job = {kernels, x.col == 1 ? to : fs_transposed(to), x, rows, depth, half};
    if (to.data) fs_parallel_ranges(x.col == 1 ? pair_rows : pair_columns, &job, lines, (double)stride);
    return job.to;
}
