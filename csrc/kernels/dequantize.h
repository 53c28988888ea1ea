/* Converts the codes of quantized_matmul.h back to floats. */

/* `to` has the strip's own FS_STRIP columns. */
static void dequantize_strip(fs_rows to, const fs_quantized *b, int64_t strip, uint32_t *scratch) {
    widen_strip(scratch, b, strip);
    const int64_t depth = b->depth, group_depth = fs_group_depth(b->bits);
    const float *scales = b->scales + strip * b->groups * FS_STRIP;
    for (int64_t first = 0; first < depth; first += group_depth, scales += FS_STRIP)
        for (int64_t p = first; p < fs_min(first + group_depth, depth); p += DEPTHS_IN_WORD, scratch += PANEL_WIDTH)
            FOR_ACROSS (j, STRIP_VECTORS) {
                const uvec biased = u_xor(u_load(scratch + j * LANES), u_set((128 - BYTE_BIAS) * 0x01010101u));
                const vec scale = v_load(scales + j * LANES);
                FS_UNROLLED (i, DEPTHS_IN_WORD) {
                    const uvec byte = u_and(u_shift_right(biased, shift_of_depth(i)), u_set(255));
                    const vec weights = v_mul(v_from_integers(u_add(byte, u_set(0u - 128))), scale);
                    if (p + i < depth) v_store(fs_at(to, p + i, j * LANES), weights);
                }
            }
}
