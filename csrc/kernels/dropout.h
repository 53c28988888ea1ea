/* Dropout's counter-based random number generator. backends/reference/dropout_mask.py generates the same bits. */

/* SplitMix64's output at position `row` of the stream that `key` seeds. */
FS_INLINE uint64_t row_seed(uint64_t key, int64_t row) {
    uint64_t x = key + (uint64_t)row * 0x9e3779b97f4a7c15u;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return x ^ x >> 31;
}

/* Returns x times the scale, or zero. The seed's halves enter before and between two rounds of a 32-bit
 * xorshift-multiply hash, so that no row is a shifted copy of another. */
FS_INLINE vec drop(const fs_dropout *dropout, vec x, uvec seed_low, uvec seed_high, uvec col) {
    uvec bits = u_add(col, seed_low);
    bits = u_mul(u_xor(bits, u_shift_right(bits, 16)), u_set(0x7feb352d));
    bits = u_xor(bits, seed_high);
    bits = u_mul(u_xor(bits, u_shift_right(bits, 15)), u_set(0x846ca68b));
    lane_mask dropped = u_less(u_shift_right(bits, 8), u_set(dropout->threshold));
    return v_select(dropped, v_set(0), v_mul(x, v_set(dropout->scale)));
}

static void dropout_row(const fs_dropout *shared, int64_t row, const float *x, int64_t count, float *out) {
    static const uint32_t lane_numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const fs_dropout dropout = *shared; /* a copy that the stores cannot alias */
    uint64_t seed = row_seed(dropout.key, row);
    uvec low = u_set((uint32_t)seed), high = u_set((uint32_t)(seed >> 32)), col = u_load(lane_numbers);
    for (int64_t i = 0; i < count; i += LANES, col = u_add(col, u_set(LANES)))
        v_put(out + i, drop(&dropout, v_get(x + i, count - i), low, high, col), count - i);
}
