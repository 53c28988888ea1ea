/* Helpers that several ops share. */
#ifndef FS_OPS_SHARED_H
#define FS_OPS_SHARED_H

#include <string.h>

#include "runtime/runtime.h"

FS_INLINE void fs_clear_rows(fs_rows x, int64_t rows, int64_t cols) {
    if (x.row == cols) cols *= rows, rows = 1;
    for (int64_t i = 0; i < rows; i++) memset(fs_at(x, i, 0), 0, (size_t)cols * sizeof(float));
}

/* Copies a matrix, on the pool, into rows that have room for a whole last vector. */
void fs_copy_to_rows(fs_rows to, fs_matrix from, int64_t rows, int64_t cols);

/* ---- bfloat16; kernels/pack_pairs.h has the layout ---- */

/* Returns the bfloat16 kernels if they are in use and a matmul of this shape repays the rounding, or else NULL. */
FS_INLINE const fs_kernels *fs_kernels_for_pairs(int64_t rows, int64_t cols, int64_t depth) {
    return fs_min(fs_min(rows, cols), depth) >= FS_SHORTEST_ROUNDED_MATMUL ? fs_paired_kernels() : NULL;
}

FS_INLINE fs_rounded_multiply fs_rounded_multiply_in_use(void) {
    const fs_kernels *kernels = fs_paired_kernels();
    return kernels ? kernels->multiply_rounded : NULL;
}

#endif
