/* What one op lends to another. */
#ifndef FS_OPS_SHARED_H
#define FS_OPS_SHARED_H

#include "runtime/runtime.h"

/* A row length for scratch: an odd number of cache lines, so that the rows fall into different cache sets. */
FS_INLINE int64_t fs_spread_row(int64_t floats) { return (fs_ceil_div(floats, FS_LINE_FLOATS) | 1) * FS_LINE_FLOATS; }

/* Copies a matrix, on the pool, into rows that have room for a whole last vector. */
void fs_copy_to_rows(fs_rows to, fs_matrix from, int64_t rows, int64_t cols);

#endif
