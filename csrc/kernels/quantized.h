/* The product with a quantised matrix, whose layout is in fastseq.h.
 *
 * The rows of a are rounded to 16 bits, not 8. A multiply-add of halves does as much on AVX2 as one of bytes, which
 * needs a second multiply to widen its sums; it cannot saturate, and a row's outliers leave the rest their digits.
 * A group's sum is an exact integer, and groups are added in order, so no result depends on its tile or its batch.
 */

enum {
    STRIP_VECTORS = FS_STRIP / LANES,
    STREAMED_ROWS = 4,       /* of a tile that widens the codes in its registers, as they come from memory */
    MOST_STREAMED_ROWS = 16, /* past which a strip is widened once, into scratch */
    STEPS_AT_ONCE = 4,
    WORDS_AHEAD = 1024,
};

/* x = factor * halves. The factor is a power of two, so that every backend rounds alike. */
static float round_row(int16_t *halves, const float *x, int64_t count, int64_t padded_count) {
    const float ROUNDER = 0x1.8p23f; /* adding it leaves the nearest integer in the low bits */
    vec largest = v_set(0), faults = v_set(0);
    FOR_VECTORS(i, left, count, {
        const vec value = v_get(x + i, left);
        largest = v_max(largest, v_from_bits(u_and(u_bits_of(value), u_set(0x7fffffff))));
        faults = v_fma(value, v_set(0), faults);
    });
    int exponent = 0;
    const float fault = v_sum_lanes(faults); /* NaN if the row holds one, or an infinity */
    if (fault == 0) frexpf(fmaxf(v_max_lanes(largest), 0x1p-100f), &exponent);
    const float stretch = ldexpf(1, 15 - exponent);
    for (int64_t i = 0; i < count; i++) {
        const float stretched = x[i] * stretch, sum = (stretched < INT16_MAX ? stretched : INT16_MAX) + ROUNDER;
        uint32_t bits;
        memcpy(&bits, &sum, sizeof bits);
        halves[i] = (int16_t)bits;
    }
    memset(halves + count, 0, (size_t)(padded_count - count) * sizeof *halves);
    return ldexpf(1, exponent - 15) + fault;
}

FS_INLINE uvec broadcast_pair(const int16_t *halves) {
    uint32_t pair;
    memcpy(&pair, halves, sizeof pair);
    return u_set(pair);
}

/* Pair `which` of the 16 / bits that a vector of codes holds. */
FS_INLINE uvec widened(uvec codes, const int8_t *levels, const int bits, const int which) {
    if (bits == 4) codes = u_look_up(levels, u_and(u_shift_right(codes, which / 2 * 4), u_set(0x0f0f0f0f)));
    return which % 2 ? u_odd_bytes(codes) : u_even_bytes(codes);
}

/* Some rows of one strip, from `first_row` on. `words` are the strip's codes, or if `bits` is 16 their widened pairs.
 */
FS_INLINE void quantized_tile(const fs_quantized_block *block, int64_t strip, int64_t first_row, const uint32_t *words,
                              const int rows, const int bits) {
    const fs_quantized *b = block->b;
    const int64_t group = fs_group_depth(bits < 16 ? bits : b->bits), a_row = b->groups * group;
    const int16_t *a = block->halves + first_row * a_row;
    const float *scales = b->scales + strip * b->groups * FS_STRIP;
    int8_t levels[16];
    memcpy(levels, b->levels, sizeof levels);

    vec totals[FS_TILE_ROWS][STRIP_VECTORS];
    FS_UNROLLED (i, rows)
        FS_UNROLLED (j, STRIP_VECTORS) totals[i][j] = v_set(0);
    for (int64_t g = 0; g < b->groups; g++, scales += FS_STRIP) {
        uvec sums[FS_TILE_ROWS][STRIP_VECTORS];
        FS_UNROLLED (i, rows)
            FS_UNROLLED (j, STRIP_VECTORS) sums[i][j] = u_set(0);
        if (bits < 16) prefetch_later(address_of(scales, WORDS_AHEAD / 4));
        for (int64_t step = 0; step < group * bits / 32; step += STEPS_AT_ONCE)
            FS_UNROLLED (unused, STEPS_AT_ONCE) {
                if (bits < 16) prefetch_later((uintptr_t)words + WORDS_AHEAD * sizeof *words);
                FS_UNROLLED (which, 16 / bits) {
                    uvec weights[STRIP_VECTORS];
                    FS_UNROLLED (j, STRIP_VECTORS) {
                        weights[j] = u_load(words + j * LANES);
                        if (bits < 16) weights[j] = widened(weights[j], levels, bits, which);
                    }
                    FS_UNROLLED (i, rows) {
                        const uvec pair = broadcast_pair(a + i * a_row);
                        FS_UNROLLED (j, STRIP_VECTORS) sums[i][j] = u_dot_halves(pair, weights[j], sums[i][j]);
                    }
                    a += 2;
                }
                words += FS_STRIP;
            }
        FS_UNROLLED (i, rows)
            FS_UNROLLED (j, STRIP_VECTORS)
                totals[i][j] = v_fma(v_from_integers(sums[i][j]), v_load(scales + j * LANES), totals[i][j]);
    }
    FS_UNROLLED (i, rows)
        FS_UNROLLED (j, STRIP_VECTORS) {
            const int64_t col = strip * FS_STRIP + j * LANES;
            const vec bias = block->bias ? v_load(block->bias + col) : v_set(0);
            v_store(fs_at(block->c, first_row + i, col),
                    v_fma(v_set(block->factors[first_row + i]), totals[i][j], bias));
        }
}

typedef void (*quantized_tile_kernel)(const fs_quantized_block *, int64_t, int64_t, const uint32_t *);

#define DEFINE_QUANTIZED_TILE(rows, bits)                                                                     \
    static void quantized_tile_##rows##_##bits(const fs_quantized_block *block, int64_t strip, int64_t first, \
                                               const uint32_t *words) {                                       \
        quantized_tile(block, strip, first, words, rows, bits);                                               \
    }
#define DEFINE_QUANTIZED_TILES(bits) \
    DEFINE_QUANTIZED_TILE(1, bits)   \
    DEFINE_QUANTIZED_TILE(2, bits)   \
    DEFINE_QUANTIZED_TILE(3, bits)   \
    DEFINE_QUANTIZED_TILE(4, bits)
#define QUANTIZED_TILES(bits) \
    quantized_tile_1_##bits, quantized_tile_2_##bits, quantized_tile_3_##bits, quantized_tile_4_##bits
DEFINE_QUANTIZED_TILES(4)
DEFINE_QUANTIZED_TILES(8)
DEFINE_QUANTIZED_TILES(16)
DEFINE_QUANTIZED_TILE(5, 16)
DEFINE_QUANTIZED_TILE(6, 16)

static const quantized_tile_kernel streamed_tiles[2][STREAMED_ROWS] = {{QUANTIZED_TILES(4)}, {QUANTIZED_TILES(8)}};
static const quantized_tile_kernel widened_tiles[FS_TILE_ROWS] = {QUANTIZED_TILES(16), quantized_tile_5_16,
                                                                  quantized_tile_6_16};

FS_INLINE void widen_lines(uint32_t *to, const uint32_t *codes, int64_t lines, const int8_t *levels, const int bits) {
    for (int64_t line = 0; line < lines; line++, codes += FS_STRIP) {
        prefetch_later((uintptr_t)codes + WORDS_AHEAD * sizeof *codes);
        FS_UNROLLED (which, 16 / bits) {
            FS_UNROLLED (j, STRIP_VECTORS)
                u_store(to + j * LANES, widened(u_load(codes + j * LANES), levels, bits, which));
            to += FS_STRIP;
        }
    }
}

/* -> (padded depth / 2, FS_STRIP) pairs */
static void widen_strip(uint32_t *to, const fs_quantized *b, int64_t strip) {
    const int64_t lines = fs_lines_of_strip(b);
    if (b->bits == 4) widen_lines(to, b->codes + strip * lines * FS_STRIP, lines, b->levels, 4);
    else widen_lines(to, b->codes + strip * lines * FS_STRIP, lines, b->levels, 8);
}

static void multiply_quantized(const fs_quantized_block *block, uint32_t *scratch) {
    const fs_quantized *b = block->b;
    const bool streams = block->rows <= MOST_STREAMED_ROWS;
    const int64_t tiles = fs_ceil_div(block->rows, streams ? STREAMED_ROWS : FS_TILE_ROWS);
    const int64_t low_height = block->rows / tiles, tall_tiles = block->rows % tiles;
    const int64_t lines = fs_lines_of_strip(b), lines_ahead = fs_ceil_div(lines, tiles);
    for (int64_t strip = block->first_strip; strip < block->end_strip; strip++) {
        const uint32_t *codes = b->codes + strip * lines * FS_STRIP;
        uintptr_t next_strip = (uintptr_t)(codes + lines * FS_STRIP);
        if (!streams) widen_strip(scratch, b, strip);
        for (int64_t tile = 0, row = 0; tile < tiles; tile++) {
            const int64_t height = low_height + (tile < tall_tiles);
            if (streams) {
                streamed_tiles[b->bits == 8][height - 1](block, strip, row, codes);
            } else {
                for (int64_t i = 0; i < lines_ahead; i++, next_strip += FS_LINE_BYTES) prefetch_later(next_strip);
                widened_tiles[height - 1](block, strip, row, scratch);
            }
            row += height;
        }
    }
}

static void dequantize_strip(fs_rows to, const fs_quantized *b, int64_t strip, uint32_t *scratch) {
    widen_strip(scratch, b, strip);
    for (int64_t p = 0; p < b->depth; p++) {
        const float *scales = b->scales + (strip * b->groups + p / fs_group_depth(b->bits)) * FS_STRIP;
        const uvec selector = u_set(p % 2 ? 1u << 16 : 1);
        FS_UNROLLED (j, STRIP_VECTORS) {
            const uvec weights = u_dot_halves(u_load(scratch + p / 2 * FS_STRIP + j * LANES), selector, u_set(0));
            v_store(fs_at(to, p, strip * FS_STRIP + j * LANES),
                    v_mul(v_from_integers(weights), v_load(scales + j * LANES)));
        }
    }
}
