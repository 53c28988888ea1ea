/* Quantises floats to the integers that quantized_matmul.h multiplies.
 *
 * Each group has its own scale, so a language model's few huge activations reduce only their neighbours' precision.
 * LANES groups are rounded at once, one in each lane, so that no step has to reduce across a vector.
 */

/* x[i] gets element i of each group. */
FS_INLINE void load_groups(vec *x, const float *const groups[LANES], const int count) {
    FS_NOT_UNROLLED (block, count / LANES) {
        vec rows[LANES];
        FS_UNROLLED (lane, LANES) rows[lane] = v_load(groups[lane] + block * LANES);
        v_transpose(rows);
        FS_UNROLLED (lane, LANES) x[block * LANES + lane] = rows[lane];
    }
}

FS_INLINE vec larger_magnitude(vec a, vec b) {
    const uvec unsigned_bits = u_set(INT32_MAX);
    return v_max(v_from_bits(u_and(u_bits_of(a), unsigned_bits)), v_from_bits(u_and(u_bits_of(b), unsigned_bits)));
}

/* Writes count / 4 vectors of bytes in the codes' order, and returns their scales.
 *
 * Without VNNI, x86 adds the products of two neighbouring bytes in 16 bits, with saturation. `limits_sums` therefore
 * also keeps the sum of such neighbours within 127, or 128 once they are rounded, and 128 * 255 fits. That costs less
 * precision than using 7 bits, and almost none in a group that has an outlier. */
FS_INLINE vec round_groups(uvec *words, const vec *x, const int count, const bool limits_sums) {
    vec limit = v_set(0x1p-100f); /* so that it has an inverse */
    vec poison = v_set(0);        /* an infinity or a NaN makes this NaN */
    FS_NOT_UNROLLED (word, count / 4) {
        const vec *four = x + 4 * word;
        const vec even = v_add(four[0], four[2]), odd = v_add(four[1], four[3]);
        vec largest = v_max(larger_magnitude(four[0], four[1]), larger_magnitude(four[2], four[3]));
        if (limits_sums) largest = v_max(largest, larger_magnitude(even, odd));
        limit = v_max(limit, largest);
        poison = v_add(poison, v_add(v_sub(even, even), v_sub(odd, odd)));
    }
    const vec stretch = v_div(v_set(127), limit);
    const vec rounder = v_set(0x1.8p23f); /* adding it leaves the nearest integer in the low bits */
    FS_NOT_UNROLLED (word, count / 4) {
        uvec bytes = u_set(0);
        FS_UNROLLED (i, 4) {
            const uvec rounded = u_bits_of(v_add(v_mul(x[4 * word + i], stretch), rounder));
            bytes = u_xor(bytes, u_shift_left(u_and(rounded, u_set(255)), shift_of_depth(i)));
        }
        words[word] = bytes;
    }
    return v_add(v_div(limit, v_set(127)), poison);
}

static void round_row(uint32_t *to, const float *x, const fs_quantized *b) {
    static const float zeros[FS_INPUT_GROUP] = {0};
    const int64_t count = fs_input_groups(b), whole = b->depth / FS_INPUT_GROUP;
    float padded[FS_INPUT_GROUP] = {0};
    memcpy(padded, x + whole * FS_INPUT_GROUP, (size_t)(b->depth % FS_INPUT_GROUP) * sizeof *x);
    for (int64_t first = 0; first < count; first += LANES) {
        const float *groups[LANES];
        FS_UNROLLED (lane, LANES) {
            const int64_t g = first + lane;
            groups[lane] = g < whole ? x + g * FS_INPUT_GROUP : g == whole ? padded : zeros;
        }
        vec values[FS_INPUT_GROUP];
        uvec words[FS_INPUT_GROUP / 4];
        uint32_t lanes[FS_GROUP_WORDS][LANES];
        load_groups(values, groups, FS_INPUT_GROUP);
        u_store(lanes[FS_GROUP_FACTOR], u_bits_of(round_groups(words, values, FS_INPUT_GROUP, true)));
        uvec total = u_set(0);
        FS_UNROLLED (i, FS_INPUT_GROUP / 4) {
            u_store(lanes[FS_GROUP_HEAD + i], words[i]);
            total = u_dot_bytes(words[i], u_set(0x01010101), total);
        }
        u_store(lanes[FS_GROUP_START], u_mul(total, u_set(0u - BYTE_BIAS))); /* which cancels the weights' bias */
        for (int64_t lane = 0; lane < fs_min(LANES, count - first); lane++)
            FS_UNROLLED (i, FS_GROUP_WORDS) to[(first + lane) * FS_GROUP_WORDS + i] = lanes[i][lane];
    }
}

static void round_to_codes(uint32_t *codes, float *scales, fs_rows from) {
    for (int first = 0; first < FS_STRIP; first += LANES) {
        const float *groups[LANES];
        FS_UNROLLED (lane, LANES) groups[lane] = fs_at(from, first + lane, 0);
        vec values[FS_GROUP_OF_8_BITS];
        uvec words[FS_GROUP_OF_8_BITS / 4];
        load_groups(values, groups, FS_GROUP_OF_8_BITS);
        v_store(scales + first, round_groups(words, values, FS_GROUP_OF_8_BITS, false));
        FS_UNROLLED (line, FS_GROUP_OF_8_BITS / 4) u_store(codes + line * FS_STRIP + first, words[line]);
    }
}
