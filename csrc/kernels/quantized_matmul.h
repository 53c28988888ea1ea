/* Multiplication by a quantised matrix, whose layout is in fastseq.h.
 *
 * Both sides are integers of 8 bits, and round_row.h prepares the left one. A group's sum is an exact integer, and
 * groups are added in order, so no result depends on its tile or its batch.
 */
enum { DEPTHS_IN_WORD = 4 };

/* The four depths of a word are in bytes 0, 2, 1 and 3. */
FS_INLINE int shift_of_depth(const int i) { return i % 2 * 16 + i / 2 * 8; }

/* With one lane, a strip is too many vectors for any registers, and unrolling it takes minutes to compile. */
#ifdef HAS_ONE_LANE
#define FOR_ACROSS(j, count) for (int j = 0; j < (count); j++)
#else
#define FOR_ACROSS FS_UNROLLED
#endif

enum {
    STRIP_VECTORS = FS_STRIP / LANES,
    PANEL_STRIPS = STRIP_VECTORS == 1 ? 2 : 1, /* strips widened together, so that a broadcast is used twice */
    PANEL_VECTORS = PANEL_STRIPS * STRIP_VECTORS,
    PANEL_WIDTH = PANEL_STRIPS * FS_STRIP,
    TALLEST_TILE = 8,
    /* Rows in a tile that widens the codes as they are loaded. It needs 8 sums to hide a dot product's latency. */
    STREAMED_ROWS = STRIP_VECTORS == 1 ? TALLEST_TILE : 4,
    MOST_STREAMED_ROWS = 16, /* with more rows, a panel is widened once, into scratch */
    STEPS_AT_ONCE = STRIP_VECTORS > 2 ? 1 : 4,
    WORDS_AHEAD = 1024,
};

typedef struct {
    int64_t first_row;
    int64_t strips[PANEL_STRIPS]; /* a lone last strip is listed twice */
    const uint32_t *words;        /* the first strip's codes, or the panel's widened ones */
} quantized_tile;

/* A line of a widened panel (`bits` is 0) is one operand of a matmul step. A line of 4-bit codes holds two. */
FS_INLINE int operands_in_line(const int bits) { return bits == 4 ? 2 : 1; }

FS_INLINE uvec widened(uvec codes, const int8_t *levels, const int bits, const int which) {
    if (bits == 4) codes = u_look_up(levels, u_and(u_shift_right(codes, which * 4), u_set(0x0f0f0f0f)));
    return u_xor(codes, u_set(BYTE_BIAS * 0x01010101u));
}

/* Adds one line of words, times the rows of a, to the sums. */
FS_INLINE void add_line(uvec sums[][PANEL_VECTORS], const uint32_t *a, int64_t a_row, const uint32_t *words,
                        const int8_t *levels, const int rows, const int vectors, const int bits) {
    if (bits) prefetch_later((uintptr_t)words + WORDS_AHEAD * sizeof *words);
    FS_UNROLLED (which, operands_in_line(bits)) {
        uvec weights[PANEL_VECTORS];
        FOR_ACROSS (j, vectors) {
            weights[j] = u_load(words + j * LANES);
            if (bits) weights[j] = widened(weights[j], levels, bits, which);
        }
        FS_UNROLLED (i, rows) {
            const uvec inputs = u_set(a[i * a_row + which]);
            FOR_ACROSS (j, vectors) sums[i][j] = u_dot_bytes(inputs, weights[j], sums[i][j]);
        }
    }
}

FS_INLINE vec factor_of(const uint32_t *group) { return v_from_bits(u_set(group[FS_GROUP_FACTOR])); }

/* Multiplies some rows by one strip of codes, or by one widened panel. */
FS_INLINE void multiply_quantized_tile(const fs_quantized_block *block, const quantized_tile *t, const int rows,
                                       const int bits) {
    const fs_quantized *b = block->b;
    const int vectors = bits ? STRIP_VECTORS : PANEL_VECTORS, operands = operands_in_line(bits);
    const int64_t lines = FS_INPUT_GROUP / DEPTHS_IN_WORD / operands, a_row = block->a_row;
    const int sharing = (bits ? bits : b->bits) == 8; /* log2 of the input groups in a group of weights */
    const uint32_t *a = block->a + t->first_row * a_row, *words = t->words;
    int8_t levels[16];
    memcpy(levels, b->levels, sizeof levels);

    vec totals[TALLEST_TILE][PANEL_VECTORS];
    FS_UNROLLED (i, rows)
        FOR_ACROSS (j, vectors) totals[i][j] = v_set(0);
    for (int64_t g = 0; g < b->groups << sharing; g++) {
        const uint32_t *group = a;
        a += FS_GROUP_HEAD;
        uvec sums[TALLEST_TILE][PANEL_VECTORS];
        FS_UNROLLED (i, rows)
            FOR_ACROSS (j, vectors) sums[i][j] = u_set(BYTE_BIAS ? group[i * a_row + FS_GROUP_START] : 0);
        for (int64_t line = 0; line < lines; line += STEPS_AT_ONCE)
            FS_UNROLLED (unused, STEPS_AT_ONCE) {
                add_line(sums, a, a_row, words, levels, rows, vectors, bits);
                a += operands;
                words += vectors * LANES;
            }
        FOR_ACROSS (j, vectors) {
            const float *scales = b->scales + (t->strips[j / STRIP_VECTORS] * b->groups + (g >> sharing)) * FS_STRIP;
            if (bits && j == 0) prefetch_later(address_of(scales, WORDS_AHEAD / 4));
            const vec scale = v_load(scales + j % STRIP_VECTORS * LANES);
            FS_UNROLLED (i, rows)
                totals[i][j] =
                    v_fma(v_from_integers(sums[i][j]), v_mul(scale, factor_of(group + i * a_row)), totals[i][j]);
        }
    }
    FOR_ACROSS (j, vectors) {
        const int64_t col = t->strips[j / STRIP_VECTORS] * FS_STRIP + j % STRIP_VECTORS * LANES;
        const vec bias = block->bias ? v_load(block->bias + col) : v_set(0);
        FS_UNROLLED (i, rows) v_store(fs_at(block->c, t->first_row + i, col), v_add(totals[i][j], bias));
    }
}

typedef void (*quantized_tile_kernel)(const fs_quantized_block *, const quantized_tile *);

#define DEFINE_QUANTIZED_TILE(rows, bits)                                                                           \
    static void quantized_tile_##rows##_##bits(const fs_quantized_block *block, const quantized_tile *t) {          \
        if (rows <= (bits ? (int)STREAMED_ROWS : (int)FS_TILE_ROWS)) multiply_quantized_tile(block, t, rows, bits); \
    }
#define DEFINE_QUANTIZED_TILES(bits) \
    DEFINE_QUANTIZED_TILE(1, bits)   \
    DEFINE_QUANTIZED_TILE(2, bits)   \
    DEFINE_QUANTIZED_TILE(3, bits)   \
    DEFINE_QUANTIZED_TILE(4, bits)   \
    DEFINE_QUANTIZED_TILE(5, bits)   \
    DEFINE_QUANTIZED_TILE(6, bits)   \
    DEFINE_QUANTIZED_TILE(7, bits)   \
    DEFINE_QUANTIZED_TILE(8, bits)
#define QUANTIZED_TILES(bits)                                                                           \
    quantized_tile_1_##bits, quantized_tile_2_##bits, quantized_tile_3_##bits, quantized_tile_4_##bits, \
        quantized_tile_5_##bits, quantized_tile_6_##bits, quantized_tile_7_##bits, quantized_tile_8_##bits
DEFINE_QUANTIZED_TILES(4)
DEFINE_QUANTIZED_TILES(8)
DEFINE_QUANTIZED_TILES(0)

static const quantized_tile_kernel streamed_tiles[2][TALLEST_TILE] = {{QUANTIZED_TILES(4)}, {QUANTIZED_TILES(8)}};
static const quantized_tile_kernel widened_tiles[TALLEST_TILE] = {QUANTIZED_TILES(0)};

FS_INLINE void widen_lines(uint32_t *to, const uint32_t *codes, int64_t lines, const int8_t *levels, const int bits) {
    for (int64_t line = 0; line < lines; line++, codes += FS_STRIP) {
        prefetch_later((uintptr_t)codes + WORDS_AHEAD * sizeof *codes);
        FS_UNROLLED (which, operands_in_line(bits)) {
            FOR_ACROSS (j, STRIP_VECTORS)
                u_store(to + j * LANES, widened(u_load(codes + j * LANES), levels, bits, which));
            to += PANEL_WIDTH;
        }
    }
}

/* Writes FS_STRIP columns of a panel, which is (padded depth / DEPTHS_IN_WORD, PANEL_WIDTH) */
static void widen_strip(uint32_t *to, const fs_quantized *b, int64_t strip) {
    const int64_t lines = fs_lines_of_strip(b);
    if (b->bits == 4) widen_lines(to, b->codes + strip * lines * FS_STRIP, lines, b->levels, 4);
    else widen_lines(to, b->codes + strip * lines * FS_STRIP, lines, b->levels, 8);
}

static void multiply_quantized(const fs_quantized_block *block, uint32_t *scratch) {
    const fs_quantized *b = block->b;
    const bool streams = block->rows <= MOST_STREAMED_ROWS;
    const quantized_tile_kernel *by_height = streams ? streamed_tiles[b->bits == 8] : widened_tiles;
    const int64_t tiles = fs_ceil_div(block->rows, streams ? STREAMED_ROWS : FS_TILE_ROWS);
    const int64_t low_height = block->rows / tiles, tall_tiles = block->rows % tiles;
    const int64_t strips_at_once = streams ? 1 : PANEL_STRIPS, lines = fs_lines_of_strip(b);
    const int64_t lines_ahead = streams ? 0 : fs_ceil_div(PANEL_STRIPS * lines, tiles);
    for (int64_t strip = block->first_strip; strip < block->end_strip; strip += strips_at_once) {
        const uint32_t *codes = b->codes + strip * lines * FS_STRIP;
        quantized_tile t = {.words = streams ? codes : scratch};
        for (int64_t i = 0; i < strips_at_once; i++) {
            t.strips[i] = fs_min(strip + i, block->end_strip - 1);
            if (!streams) widen_strip(scratch + i * FS_STRIP, b, t.strips[i]);
        }
        uintptr_t next_panel = (uintptr_t)codes + (uintptr_t)(PANEL_STRIPS * lines * FS_LINE_BYTES);
        for (int64_t index = 0; index < tiles; index++) {
            const int64_t height = low_height + (index < tall_tiles);
            for (int64_t i = 0; i < lines_ahead; i++, next_panel += FS_LINE_BYTES) prefetch_later(next_panel);
            by_height[height - 1](block, &t);
            t.first_row += height;
        }
    }
}
