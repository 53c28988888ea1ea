/* Compiles the matmul once more, for operands whose elements are pairs of bfloat16. pack_pairs.h has their layout. */
#include <float.h>
#include <math.h>

#include "kernels/dispatch.h"
#include "simd/control.h"
#include "simd/math.h"

#include "kernels/activation.h"
#include "kernels/pairs.h"

#define v_matmul_step v_dot_pairs
#include "kernels/matmul.h"

#include "kernels/pack_pairs.h"
#include "kernels/paired_strips.h"

static void multiply_rounding_a(const fs_block *block, float *scratch) {
    const fs_rows pairs = {scratch, fs_spread_row(fs_paired_depth(block->depth))};
    /* Rows that come from memory are rounded a tile at a time, so that each tile can prefetch those of the next. */
    const bool by_tiles = block->cold && block->a.col == 1;
    const int64_t parts = by_tiles ? fs_ceil_div(block->rows, TILE_ROWS) : 1;
    fs_block part = *block;
    part.a = fs_as_matrix(pairs);
    part.depth = fs_paired_depth(block->depth);
    for (int64_t index = 0, first = 0; index < parts; index++, first += part.rows) {
        const fs_matrix floats = fs_matrix_from(block->a, first, 0);
        part.rows = fs_ceil_div(block->rows - first, parts - index);
        part.c = fs_rows_from(block->c, first, 0);
        part.epilogue = fs_epilogue_from(block->epilogue, first, 0);
        if (block->addend.data) part.addend = fs_rows_from(block->addend, first, 0);
        if (by_tiles) part.unrounded = (fs_rows){floats.data, floats.row};
        pair_rows(pairs, floats, part.rows, block->depth);
        multiply(&part);
    }
}

static void multiply_rounded(const fs_block *block, float *scratch) {
    fs_block paired = *block;
    paired.b = (fs_rows){scratch, STRIP_WIDTH};
    paired.b_strip = fs_paired_depth(block->depth) * STRIP_WIDTH;
    for (int64_t strip = 0; strip * STRIP_WIDTH < block->cols; strip++, scratch += paired.b_strip) {
        const int64_t cols = fs_round_up(fs_min(block->cols - strip * STRIP_WIDTH, STRIP_WIDTH), LANES);
        pair_strips_of_rows((fs_rows){scratch, STRIP_WIDTH}, 0, fs_rows_from(block->b, 0, strip * block->b_strip),
                            block->depth, cols);
    }
    if (!block->paired_a.data) {
        multiply_rounding_a(&paired, scratch);
        return;
    }
    paired.a = fs_as_matrix(block->paired_a);
    paired.depth = fs_paired_depth(block->depth);
    multiply(&paired);
}

void USE_PAIRS_SYMBOL(fs_kernels *kernels) {
    kernels->pair_rows = pair_rows;
    kernels->pair_strips = pair_strips;
    kernels->pack_bfloat16 = pack_bfloat16;
    kernels->multiply_rounding_a = multiply_rounding_a;
    kernels->multiply = multiply;
    kernels->multiply_strips = multiply_strips;
    kernels->multiply_rounded = multiply_rounded;
    kernels->multiply_by_dots = kernels->multiply_by_rows = NULL; /* matmuls with so few rows never use bfloat16 */
    kernels->one = 0x1.007fp0f;                                   /* whose two halves are each a bfloat16 one */
}
