/* Compiles the matmul once more, for operands whose elements are pairs of bfloat16. ops/pairs.c has their layout. */
#include <float.h>
#include <math.h>

#include "kernels/dispatch.h"
#include "simd/control.h"
#include "simd/math.h"

#include "kernels/activation.h"
#include "kernels/pairs.h"

#define v_matmul_step v_dot_pairs
#include "kernels/matmul.h"

/* pair_row for data in cache, into padded scratch. Only the first `partners` elements have a partner. */
FS_INLINE void pair_padded(float *out, const float *first, const float *second, int64_t count, int64_t partners) {
    int64_t i = 0;
    for (; i + LANES <= partners; i += LANES) v_store(out + i, v_pair(v_load(first + i), v_load(second + i)));
    for (; i < count; i += LANES) {
        const vec partner = i < partners ? v_get(second + i, partners - i) : v_set(0);
        v_store(out + i, v_pair(v_get(first + i, count - i), partner));
    }
}

/* Pairs each row of x (depth, cols) with the row that is half the depth below it. */
FS_INLINE void pair_down(fs_rows to, fs_rows x, int64_t depth, int64_t cols) {
    const int64_t half = fs_paired_depth(depth), whole = depth - half;
    for (int64_t p = 0; p < whole; p++) pair_padded(fs_at(to, p, 0), fs_at(x, p, 0), fs_at(x, p + half, 0), cols, cols);
    if (whole < half) pair_padded(fs_at(to, whole, 0), fs_at(x, whole, 0), NULL, cols, 0);
}

static void multiply_rounded(const fs_block *block, float *scratch) {
    const int64_t depth = block->depth, half = fs_paired_depth(depth);
    fs_block paired = *block;
    paired.depth = half;
    paired.b = (fs_rows){scratch, STRIP_WIDTH};
    paired.b_strip = half * STRIP_WIDTH;
    for (int64_t strip = 0; strip * STRIP_WIDTH < block->cols; strip++, scratch += paired.b_strip) {
        const int64_t cols = fs_round_up(fs_min(block->cols - strip * STRIP_WIDTH, STRIP_WIDTH), LANES);
        pair_down((fs_rows){scratch, STRIP_WIDTH}, fs_rows_from(block->b, 0, strip * block->b_strip), depth, cols);
    }

    if (block->a.col == 1) {
        const fs_rows from = {block->a.data, block->a.row}, to = {scratch, fs_spread_row(half)};
        for (int64_t i = 0; i < block->rows; i++)
            pair_padded(fs_at(to, i, 0), fs_at(from, i, 0), fs_at(from, i, half), half, depth - half);
        paired.a = fs_as_matrix(to);
    } else {
        const fs_rows to = {scratch, fs_spread_row(block->rows)};
        pair_down(to, (fs_rows){block->a.data, block->a.col}, depth, block->rows);
        paired.a = fs_transposed(fs_as_matrix(to));
    }
    multiply(&paired);
}

void USE_PAIRS_SYMBOL(fs_kernels *kernels) {
    kernels->pair_row = pair_row;
    kernels->multiply = multiply;
    kernels->multiply_rounded = multiply_rounded;
    kernels->multiply_by_dots = kernels->multiply_by_rows = NULL; /* matmuls with so few rows never use bfloat16 */
    kernels->one = 0x1.007fp0f;                                   /* whose two halves are each a bfloat16 one */
}
