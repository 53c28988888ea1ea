/* The matmul micro-kernel, and the loop that tiles it over a block.
 *
 * A tile of c stays in registers while the depth is walked: each step loads one row of a strip of
 * b and broadcasts one element from each row of a. Every element of c is one chain of multiply-adds
 * in depth order, so its bits do not depend on the tile that it fell into.
 */
#ifndef v_matmul_step
#define v_matmul_step v_fma
#endif

enum {
    STRIP_WIDTH = TILE_VECTORS * LANES,
    FETCHES_B = STRIP_WIDTH > FS_LINE_FLOATS, /* at one line per step, the hardware prefetcher keeps up */
    B_STEPS_AHEAD = 8,
    QUEUED_LINES = STRIP_WIDTH, /* fetched before each tile; a wider one takes longer */
    LEG = FS_LINE_FLOATS,       /* steps of the depth between two rounds of prefetching */
};

/* Each LEG steps, `count` addresses are prefetched, `stride` bytes apart, and `first` increases by `advance`. */
typedef struct {
    uintptr_t first, stride, advance;
    int64_t count;
} lookahead;

typedef struct {
    const float *a, *b, *addend;
    float *c;
    int64_t last_cols; /* in the tile's last vector */
    bool fetching;
    lookahead next_operand;
    uintptr_t next_c, c_row_bytes;
    int64_t next_c_rows;
} tile;

/* These always run to the largest tile's size: a one-iteration loop makes Clang 14 keep its array on the stack. */
#define EACH_ROW(i)            \
    FS_UNROLLED (i, TILE_ROWS) \
        if (i < rows)
#define EACH_VECTOR(j)            \
    FS_UNROLLED (j, TILE_VECTORS) \
        if (j < vectors)

/* Prefetches a few lines at a time, because a burst would stall the multiply-adds behind it. */
FS_INLINE void fetch_ahead(tile *t) {
    uintptr_t line = t->next_operand.first;
    for (int64_t i = t->next_operand.count; i > 0; i--, line += t->next_operand.stride) prefetch_later(line);
    t->next_operand.first += t->next_operand.advance;
    if (t->next_c_rows-- <= 0) return;
    FS_UNROLLED (j, (STRIP_WIDTH + FS_LINE_FLOATS - 1) / FS_LINE_FLOATS) prefetch_later(t->next_c + j * FS_LINE_BYTES);
    t->next_c += t->c_row_bytes;
}

FS_INLINE void multiply_step(vec sums[][TILE_VECTORS], const float *a, int64_t a_row, const float *b, const int rows,
                             const int vectors, const bool fetching) {
    vec b_row[TILE_VECTORS];
    EACH_VECTOR (j) {
        b_row[j] = v_load(b + j * LANES);
        if (fetching && j * LANES % FS_LINE_FLOATS == 0)
            prefetch_soon(address_of(b, B_STEPS_AHEAD * STRIP_WIDTH + j * LANES));
    }
    EACH_ROW (i) {
        vec a_element = v_set(a[i * a_row]);
        EACH_VECTOR (j) sums[i][j] = v_matmul_step(a_element, b_row[j], sums[i][j]);
    }
}

FS_INLINE void multiply_tile(const fs_block *block, tile *t, const int rows, const int vectors) {
    const int64_t a_row = block->a.row, a_step = block->a.col, b_step = block->b.row, c_row = block->c.row;
    const float *a = t->a, *b = t->b;

    vec sums[TILE_ROWS][TILE_VECTORS];
    EACH_ROW (i)
        EACH_VECTOR (j) sums[i][j] = v_set(0);

    /* The loops are unrolled because a core that runs two threads has few instructions to spare. */
    int64_t left = block->depth;
    for (; t->fetching && left >= LEG; left -= LEG) {
        fetch_ahead(t);
        FS_UNROLL_PARTLY
        for (int step = 0; step < LEG; step++, a++, b += STRIP_WIDTH)
            multiply_step(sums, a, a_row, b, rows, vectors, FETCHES_B);
    }
    if (t->fetching && left > 0) fetch_ahead(t);
    FS_UNROLL_PARTLY
    for (; left > 0; left--, a += a_step, b += b_step) multiply_step(sums, a, a_row, b, rows, vectors, false);

    const vec alpha = v_set(block->alpha);
    const int64_t last_cols = t->last_cols, addend_row = block->addend.row;
    const float *addend = t->addend;
    float *c = t->c;
    EACH_ROW (i)
        EACH_VECTOR (j) {
            int64_t cols = j == vectors - 1 ? last_cols : LANES;
            vec base = addend ? v_get(addend + i * addend_row + j * LANES, cols) : v_set(0);
            v_put(c + i * c_row + j * LANES, v_fma(alpha, sums[i][j], base), cols);
        }
}

/* One function for each tile shape, so that each gets the registers to itself. */
#define DEFINE_TILE(rows, vectors)                                                                     \
    static void tile_##rows##_##vectors(const fs_block *block, tile *t) {                              \
        if (rows <= TILE_ROWS && vectors <= TILE_VECTORS)                                              \
            multiply_tile(block, t, (int)fs_min(rows, TILE_ROWS), (int)fs_min(vectors, TILE_VECTORS)); \
    }
#define DEFINE_TILES(rows) \
    DEFINE_TILE(rows, 1)   \
    DEFINE_TILE(rows, 2)   \
    DEFINE_TILE(rows, 3)   \
    DEFINE_TILE(rows, 4)
#define TILES(rows) {tile_##rows##_1, tile_##rows##_2, tile_##rows##_3, tile_##rows##_4}
DEFINE_TILES(1)
DEFINE_TILES(2)
DEFINE_TILES(3)
DEFINE_TILES(4)
DEFINE_TILES(5)
DEFINE_TILES(6)

static void (*const tile_kernels[FS_TILE_ROWS][4])(const fs_block *, tile *) = {
    TILES(1), TILES(2), TILES(3), TILES(4), TILES(5), TILES(6),
};

/* The strips divide the rows among them, and each prefetches one line of its rows every LEG steps. */
FS_INLINE lookahead next_rows_of_a(const fs_block *block, uintptr_t rows, int64_t strip, int64_t share) {
    return (lookahead){.first = rows + bytes_of(strip * share * block->a.row),
                       .stride = bytes_of(block->a.row),
                       .advance = FS_LINE_BYTES,
                       .count = fs_min(share, TILE_ROWS - strip * share)};
}

/* A row of floats has twice the lines of its pairs, so the odd strips take the odd lines. */
FS_INLINE lookahead next_unrounded_rows(const fs_block *block, int64_t strip, int64_t share) {
    const int64_t first_row = strip / 2 * share;
    return (lookahead){.first = address_of(block->unrounded.data, (block->rows + first_row) * block->unrounded.row +
                                                                      strip % 2 * FS_LINE_FLOATS),
                       .stride = bytes_of(block->unrounded.row),
                       .advance = 2 * FS_LINE_BYTES,
                       .count = fs_min(share, TILE_ROWS - first_row)};
}

/* Spreads the prefetches of upcoming memory evenly over all the tiles of this block. */
FS_INLINE lookahead upcoming_memory(const fs_block *block, int64_t tiles) {
    const int64_t legs = tiles * fs_ceil_div(fs_max(block->depth, 1), LEG);
    const int64_t advance = fs_ceil_div(block->upcoming_floats, legs);
    const int64_t stride = block->upcoming_is_cold ? FS_LINE_FLOATS : (int64_t)SPARSE_FETCH;
    return (lookahead){(uintptr_t)block->upcoming, bytes_of(stride), bytes_of(advance), fs_ceil_div(advance, stride)};
}

FS_INLINE void fetch_sparsely(fs_rows x, int64_t rows, int64_t cols) {
    for (int64_t i = 0; i < rows; i++)
        for (int64_t j = 0; j < cols; j += SPARSE_FETCH / 2) prefetch_later(address_of(x.data, i * x.row + j));
}

typedef struct {
    int64_t row, col, lines; /* lines is how far it advances for each tile */
} fetch_position;

/* Tiles read an unpacked b down its columns, but memory is fastest for a single stream along its rows. */
FS_INLINE void fetch_next_rows(const fs_block *block, fetch_position *next) {
    for (int64_t i = 0; i < next->lines; i++) {
        prefetch_later(address_of(block->b.data, next->row * block->b.row + next->col));
        next->col += FS_LINE_FLOATS;
        if (next->col >= block->cols) next->col = 0, next->row++;
    }
}

static void multiply(const fs_block *block) {
    if (block->rows == 0 || block->cols == 0) return;
    /* The tiles get equal heights: 20 rows run faster as four tiles of 5 than as 6, 6, 6 and 2. */
    const int64_t row_tiles = fs_ceil_div(block->rows, TILE_ROWS);
    const int64_t low_height = block->rows / row_tiles, tall_tiles = block->rows % row_tiles;

    const int64_t strips = fs_ceil_div(block->cols, STRIP_WIDTH);
    const int64_t a_rows_per_strip =
        block->cold ? fs_ceil_div(TILE_ROWS, block->unrounded.data ? fs_max(strips / 2, 1) : strips) : 0;

    fetch_position next_b = {.row = block->depth};
    if (block->b_goes_on)
        next_b.lines = fs_ceil_div(block->depth * fs_ceil_div(block->cols, FS_LINE_FLOATS), strips * row_tiles);
    const bool packed = block->a.col == 1 && block->b.row == STRIP_WIDTH;
    tile t = {.fetching = packed && (block->cold || block->upcoming), .c_row_bytes = bytes_of(block->c.row)};
    if (block->upcoming) t.next_operand = upcoming_memory(block, row_tiles * strips);
    for (int64_t index = 0, i = 0; index < row_tiles; index++) {
        const int64_t height = low_height + (index < tall_tiles);
        t.a = block->a.data + i * block->a.row;
        if (block->epilogue.slopes.data)
            fetch_sparsely(fs_rows_from(block->epilogue.slopes, i, 0), height, block->cols);
        if (block->epilogue.shortcut.data)
            fetch_sparsely(fs_rows_from(block->epilogue.shortcut, i, 0), height, block->cols);
        for (int64_t strip = 0; strip < strips; strip++) {
            const int64_t j = strip * STRIP_WIDTH, width = fs_min(block->cols - j, STRIP_WIDTH);
            const int64_t vectors = fs_ceil_div(width, LANES);
            t.b = block->b.data + strip * block->b_strip;
            t.c = fs_at(block->c, i, j);
            t.addend = block->addend.data ? fs_at(block->addend, i, j) : NULL;
            t.last_cols = width - (vectors - 1) * LANES;
            if (block->cold) {
                t.next_operand = block->unrounded.data ? next_unrounded_rows(block, strip, a_rows_per_strip)
                                                       : next_rows_of_a(block, address_of(t.a, height * block->a.row),
                                                                        strip, a_rows_per_strip);
                t.next_c = address_of(t.c, strip + 1 < strips ? STRIP_WIDTH : height * block->c.row - j);
                t.next_c_rows = TILE_ROWS;
            }
            if (block->b_goes_on) fetch_next_rows(block, &next_b);
            if (block->queue) fs_fetch_some(block->queue, QUEUED_LINES);
            tile_kernels[height - 1][vectors - 1](block, &t);
        }
        if (block->epilogue.activation) {
            const fs_epilogue epilogue = fs_epilogue_from(block->epilogue, i, 0);
            finish(&epilogue, fs_rows_from(block->c, i, 0), height, block->cols);
        }
        i += height;
    }
}
