/* Walks a few rows over the strips of a bfloat16 matrix, which is read from memory once. */

enum { BYTES_AHEAD = 4096 };

typedef struct {
    const float *words;
    int64_t row, col;
    uintptr_t ahead, advance; /* the address to prefetch, and how far it moves for each line */
} strip_tile;

typedef void (*strip_tile_kernel)(const fs_block *, const strip_tile *);

/* by_height[h - 1] multiplies h rows by `width` columns. */
FS_INLINE void walk_strips(const fs_block *block, const fs_bfloat16 *b, const strip_tile_kernel *by_height,
                           int64_t tallest, int64_t width) {
    if (block->rows == 0) return;
    const int64_t tiles = fs_ceil_div(block->rows, tallest);
    const int64_t low_height = block->rows / tiles, tall_tiles = block->rows % tiles;
    /* Several tiles share one strip, so they also share the prefetching of the next. */
    const uintptr_t distance = tiles == 1 ? BYTES_AHEAD : bytes_of(b->lines * FS_STRIP);
    strip_tile t = {.advance = (uintptr_t)fs_ceil_div(FS_LINE_BYTES, tiles)};
    for (t.col = 0; t.col < block->cols; t.col += width) {
        t.words = fs_words_at(b, b->first_row, b->first_col + t.col);
        t.ahead = (uintptr_t)t.words + distance;
        t.row = 0;
        for (int64_t index = 0; index < tiles; index++) {
            const int64_t height = low_height + (index < tall_tiles);
            by_height[height - 1](block, &t);
            t.ahead += t.advance * (uintptr_t)(block->depth / 2);
            t.row += height;
        }
    }
}

FS_INLINE void store_sum(const fs_block *block, int64_t row, int64_t col, vec sum) {
    const vec base = block->addend.data ? v_load(fs_at(block->addend, row, col)) : v_set(0);
    v_store(fs_at(block->c, row, col), v_fma(v_set(block->alpha), sum, base));
}
