/* What one op lends to another. */
#ifndef FS_OPS_SHARED_H
#define FS_OPS_SHARED_H

#include <string.h>

#include "runtime/runtime.h"

/* A row length for scratch: an odd number of cache lines, so that the rows fall into different cache sets. */
FS_INLINE int64_t fs_spread_row(int64_t floats) { return (fs_ceil_div(floats, FS_LINE_FLOATS) | 1) * FS_LINE_FLOATS; }

FS_INLINE void fs_clear_rows(fs_rows x, int64_t rows, int64_t cols) {
    if (x.row == cols) cols *= rows, rows = 1;
    for (int64_t i = 0; i < rows; i++) memset(fs_at(x, i, 0), 0, (size_t)cols * sizeof(float));
}

/* Copies a matrix, on the pool, into rows that have room for a whole last vector. */
void fs_copy_to_rows(fs_rows to, fs_matrix from, int64_t rows, int64_t cols);

#endif
