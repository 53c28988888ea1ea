/* Multiplies a few rows by a matrix that is stored in bfloat16. Its words are already pairs, so it is read in place.
 *
 * The block's a is in pairs too, but its depth counts floats. Every height of tile adds in the same order, so a row's
 * result does not depend on the other rows.
 */
#include "kernels/strip_walk.h"

enum { PAIRED_ROWS = 8 };

/* The even and the odd lines have their own sums, since one sum could not hide the latency of the instruction. */
FS_INLINE void multiply_paired_tile(const fs_block *block, const strip_tile *t, const int rows) {
    vec sums[2][PAIRED_ROWS];
    FS_UNROLLED (i, rows) sums[0][i] = sums[1][i] = v_set(0);
    const int64_t a_row = block->a.row, lines = fs_paired_depth(block->depth);
    const float *a = block->a.data + t->row * a_row, *words = t->words;
    uintptr_t ahead = t->ahead;
    for (int64_t left = lines / 2; left > 0; left--)
        FS_UNROLLED (chain, 2) {
            prefetch_once(ahead); /* so that the weights do not push Python and the KV cache out of the caches */
            const vec weights = v_load(words);
            FS_UNROLLED (i, rows) sums[chain][i] = v_dot_pairs(weights, v_set(a[i * a_row]), sums[chain][i]);
            a++, words += FS_STRIP, ahead += t->advance;
        }
    if (lines % 2)
        FS_UNROLLED (i, rows) sums[0][i] = v_dot_pairs(v_load(words), v_set(a[i * a_row]), sums[0][i]);
    FS_UNROLLED (i, rows) store_sum(block, t->row + i, t->col, v_add(sums[0][i], sums[1][i]));
}

#define DEFINE_PAIRED_TILE(rows) \
    static void paired_tile_##rows(const fs_block *block, const strip_tile *t) { multiply_paired_tile(block, t, rows); }
DEFINE_PAIRED_TILE(1)
DEFINE_PAIRED_TILE(2)
DEFINE_PAIRED_TILE(3)
DEFINE_PAIRED_TILE(4)
DEFINE_PAIRED_TILE(5)
DEFINE_PAIRED_TILE(6)
DEFINE_PAIRED_TILE(7)
DEFINE_PAIRED_TILE(8)

static const strip_tile_kernel paired_tiles[PAIRED_ROWS] = {
    paired_tile_1, paired_tile_2, paired_tile_3, paired_tile_4,
    paired_tile_5, paired_tile_6, paired_tile_7, paired_tile_8,
};

static void multiply_strips(const fs_block *block, const fs_bfloat16 *b) {
    walk_strips(block, b, paired_tiles, PAIRED_ROWS, LANES);
}
