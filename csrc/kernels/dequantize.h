/* Converts the codes of quantized_matmul.h back to floats, and rounds those again for the transposed matrix. */

/* `to` has the strip's own FS_STRIP columns. */
static void dequantize_strip(fs_rows to, const fs_quantized *b, int64_t strip, uint32_t *scratch) {
    widen_strip(scratch, b, strip);
    for (int64_t p = 0; p < b->depth; p++) {
        const int64_t group = b->bits == 4 ? p / FS_GROUP_OF_4_BITS : p / FS_GROUP_OF_8_BITS; /* these are shifts */
        const float *scales = b->scales + (strip * b->groups + group) * FS_STRIP;
        const uvec selector = u_set(p % 2 ? 1u << 16 : 1);
        FOR_ACROSS (j, STRIP_VECTORS) {
            const uvec weights = u_dot_halves(u_load(scratch + p / 2 * PANEL_WIDTH + j * LANES), selector, u_set(0));
            v_store(fs_at(to, p, j * LANES), v_mul(v_from_integers(weights), v_load(scales + j * LANES)));
        }
    }
}

static void round_to_codes(uint32_t *codes, float *scales, fs_rows from) {
    for (int col = 0; col < FS_STRIP; col++) {
        int8_t bytes[FS_GROUP_OF_8_BITS];
        uint32_t words[FS_GROUP_OF_8_BITS / 4];
        scales[col] = round_to_bytes(bytes, fs_at(from, col, 0), FS_GROUP_OF_8_BITS);
        order_as_codes(words, bytes, FS_GROUP_OF_8_BITS);
        FS_UNROLLED (line, FS_GROUP_OF_8_BITS / 4) codes[line * FS_STRIP + col] = words[line];
    }
}
