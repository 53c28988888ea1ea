/* Multiplication by a matrix of bfloat16, whose layout is in fastseq.h. Widening a value to float is exact.
 *
 * With few rows, reading the matrix dominates, so a tile widens it in registers. With many, each block of it is widened
 * once into the layout that the float matmul reads.
 */
#include "kernels/strip_walk.h"

enum { LINE_VECTORS = FS_STRIP / LANES < TILE_VECTORS ? FS_STRIP / LANES : TILE_VECTORS }; /* the width of a tile */

static void pair_runs(float *out, const float *first, const float *second, int64_t count) {
    FOR_VECTORS(i, left, count, { v_put(out + i, v_pair(v_get(first + i, left), v_get(second + i, left)), left); });
}

static void split_pairs(float *first, float *second, const float *pairs, int64_t count) {
    FOR_VECTORS(i, left, count, {
        const vec both = v_get(pairs + i, left);
        v_put(first + i, first_of_pairs(both), left);
        v_put(second + i, second_of_pairs(both), left);
    });
}

/* ---- Widening a block ---- */

static void widen_columns(fs_rows to, int64_t strip, const fs_bfloat16 *b, int64_t rows, int64_t cols) {
    for (int64_t j = 0; j < cols; j += LINE_VECTORS * LANES) {
        const float *words = fs_words_at(b, b->first_row, b->first_col + j);
        float *out = to.data + j / to.row * strip + j % to.row;
        for (int64_t p = 0; p < rows; p += 2, words += FS_STRIP, out += 2 * to.row) {
            prefetch_later((uintptr_t)words + BYTES_AHEAD);
            FS_UNROLLED (v, LINE_VECTORS) {
                const vec pairs = v_load(words + v * LANES);
                v_store(out + v * LANES, first_of_pairs(pairs));
                if (p + 1 < rows) v_store(out + to.row + v * LANES, second_of_pairs(pairs));
            }
        }
    }
}

/* The block's rows are columns of the stored matrix. */
static void widen_transposed(fs_rows to, int64_t strip, const fs_bfloat16 *b, int64_t rows, int64_t cols) {
    const uintptr_t next_strip = bytes_of(b->lines * FS_STRIP);
    for (int64_t p = 0; p < rows; p += LANES) {
        const bool starts_strip = p % FS_STRIP == 0;
        for (int64_t j = 0; j < cols; j += LANES) {
            const int64_t depth = b->first_col + j;
            const float *words = fs_words_at(b, depth, b->first_row + p);
            vec block[LANES];
            FS_UNROLLED (i, LANES) {
                const vec pairs = v_load(words + i / 2 * FS_STRIP);
                if (starts_strip && i % 2 == 0) prefetch_later(address_of(words, i / 2 * FS_STRIP) + next_strip);
                block[i] = (LANES == 1 ? depth : i) % 2 ? second_of_pairs(pairs) : first_of_pairs(pairs);
            }
            v_transpose(block);
            float *out = to.data + j / STRIP_WIDTH * strip + p * STRIP_WIDTH + j % STRIP_WIDTH;
            FS_UNROLLED (i, LANES)
                if (p + i < rows) v_store(out + i * STRIP_WIDTH, block[i]);
        }
    }
}

static void pack_bfloat16(float *strips, int64_t strip, const fs_bfloat16 *b, int64_t rows, int64_t cols) {
    const fs_rows to = {strips, STRIP_WIDTH};
    if (b->transposed) widen_transposed(to, strip, b, rows, cols);
    else widen_columns(to, strip, b, rows, cols);
}

/* ---- Widening in registers ---- */

FS_INLINE void add_depth(vec sums[][LINE_VECTORS], const float *a, int64_t a_row, const float *words, const int rows,
                         const bool is_second) {
    vec weights[LINE_VECTORS];
    FS_UNROLLED (j, LINE_VECTORS) {
        const vec pairs = v_load(words + j * LANES);
        weights[j] = is_second ? second_of_pairs(pairs) : first_of_pairs(pairs);
    }
    EACH_ROW (i) {
        const vec input = v_set(a[i * a_row]);
        FS_UNROLLED (j, LINE_VECTORS) sums[i][j] = v_fma(input, weights[j], sums[i][j]);
    }
}

FS_INLINE void multiply_widening_tile(const fs_block *block, const strip_tile *t, const int rows) {
    /* A small tile has too few sums to hide the latency of a multiply-add, so the odd depths get their own. Rows are
     * never divided among tasks finely enough to change that choice. */
    const bool has_two_chains = rows <= 2 || LINE_VECTORS == 1;
    vec even[TILE_ROWS][LINE_VECTORS], odd[TILE_ROWS][LINE_VECTORS];
    EACH_ROW (i)
        FS_UNROLLED (j, LINE_VECTORS) even[i][j] = odd[i][j] = v_set(0);

    const int64_t a_row = block->a.row;
    const float *a = block->a.data + t->row * a_row, *words = t->words;
    uintptr_t ahead = t->ahead;
    for (int64_t left = block->depth / 2; left > 0; left--, a += 2, words += FS_STRIP, ahead += t->advance) {
        prefetch_later(ahead);
        add_depth(even, a, a_row, words, rows, false);
        if (has_two_chains) add_depth(odd, a + 1, a_row, words, rows, true);
        else add_depth(even, a + 1, a_row, words, rows, true);
    }
    if (block->depth % 2) add_depth(even, a, a_row, words, rows, false);

    EACH_ROW (i)
        FS_UNROLLED (j, LINE_VECTORS) {
            const vec sum = has_two_chains ? v_add(even[i][j], odd[i][j]) : even[i][j];
            store_sum(block, t->row + i, t->col + j * LANES, sum);
        }
}

#define DEFINE_WIDENING_TILE(rows)                                                 \
    static void widening_tile_##rows(const fs_block *block, const strip_tile *t) { \
        if (rows <= TILE_ROWS) multiply_widening_tile(block, t, rows);             \
    }
DEFINE_WIDENING_TILE(1)
DEFINE_WIDENING_TILE(2)
DEFINE_WIDENING_TILE(3)
DEFINE_WIDENING_TILE(4)
DEFINE_WIDENING_TILE(5)
DEFINE_WIDENING_TILE(6)

static const strip_tile_kernel widening_tiles[FS_TILE_ROWS] = {
    widening_tile_1, widening_tile_2, widening_tile_3, widening_tile_4, widening_tile_5, widening_tile_6,
};

static void multiply_strips(const fs_block *block, const fs_bfloat16 *b) {
    walk_strips(block, b, widening_tiles, TILE_ROWS, LINE_VECTORS * LANES);
}
