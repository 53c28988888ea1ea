/* From floats to the integers of quantized_product.h, and back. */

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

static void dequantize_strip(fs_rows to, const fs_quantized *b, int64_t strip, uint32_t *scratch) {
    widen_strip(scratch, b, strip);
    for (int64_t p = 0; p < b->depth; p++) {
        const float *scales = b->scales + (strip * b->groups + p / fs_group_depth(b->bits)) * FS_STRIP;
        const uvec selector = u_set(p % 2 ? 1u << 16 : 1);
        FOR_ACROSS (j, STRIP_VECTORS) {
            const uvec weights = u_dot_halves(u_load(scratch + p / 2 * PANEL_WIDTH + j * LANES), selector, u_set(0));
            v_store(fs_at(to, p, strip * FS_STRIP + j * LANES),
                    v_mul(v_from_integers(weights), v_load(scales + j * LANES)));
        }
    }
}
