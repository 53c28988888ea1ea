/* Converts the codes of quantized_matmul.h back to floats. */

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
