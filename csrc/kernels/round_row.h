/* Quantises a row of floats to the integers that quantized_matmul.h multiplies. Compilers vectorise these loops.
 *
 * Each group has its own scale, so a language model's few huge activations reduce only their neighbours' precision.
 */

/* Rounds x to integers, with the largest as 127, and returns their scale. */
FS_INLINE float round_to_bytes(int8_t *bytes, const float *x, const int count) {
    const float ROUNDER = 0x1.8p23f;   /* adding it leaves the nearest integer in the low bits */
    int32_t largest_bits = 0x0d800000; /* 2^-100, so that it has an inverse */
    FS_NOT_UNROLLED (i, count) {
        int32_t size;
        memcpy(&size, x + i, sizeof size);
        size &= INT32_MAX; /* as integers, magnitudes keep their order, and NaN is the greatest */
        largest_bits = size > largest_bits ? size : largest_bits;
    }
    float largest;
    memcpy(&largest, &largest_bits, sizeof largest);
    const float stretch = 127 / largest;
    FS_NOT_UNROLLED (i, count) {
        const float rounded = x[i] * stretch + ROUNDER;
        uint32_t low_bits;
        memcpy(&low_bits, &rounded, sizeof low_bits);
        bytes[i] = (int8_t)low_bits;
    }
    return largest / 127 + 0 * largest; /* an infinity gives NaN too */
}

/* Copies bytes into words, in the codes' order: 0, 2, 1, 3. */
FS_INLINE void order_as_codes(uint32_t *words, const int8_t *bytes, const int count) {
    FS_NOT_UNROLLED (i, count / 4) {
        uint32_t word;
        memcpy(&word, bytes + 4 * i, sizeof word);
        words[i] = (word & 0xff0000ff) | (word >> 8 & 0xff00) | (word << 8 & 0xff0000);
    }
}

/* Writes FS_GROUP_HEAD words, and then the integers. */
FS_INLINE void round_group(uint32_t *to, const float *x) {
    int8_t bytes[FS_INPUT_GROUP];
    const float factor = round_to_bytes(bytes, x, FS_INPUT_GROUP);
    memcpy(to + FS_GROUP_FACTOR, &factor, sizeof factor);
    int32_t sum = 0;
    FS_NOT_UNROLLED (i, BYTE_BIAS ? FS_INPUT_GROUP : 0) sum += bytes[i];
    to[FS_GROUP_START] = (uint32_t)(-sum * BYTE_BIAS);

    if (DEPTHS_IN_WORD == 4) {
        order_as_codes(to + FS_GROUP_HEAD, bytes, FS_INPUT_GROUP);
        return;
    }
    int16_t halves[FS_INPUT_GROUP];
    FS_NOT_UNROLLED (i, FS_INPUT_GROUP) halves[i] = bytes[i];
    memcpy(to + FS_GROUP_HEAD, halves, sizeof halves);
}

static void round_row(uint32_t *to, const float *x, const fs_quantized *b) {
    const int64_t end = fs_input_groups(b) * FS_INPUT_GROUP;
    float padded[FS_INPUT_GROUP];
    for (int64_t first = 0; first < end; first += FS_INPUT_GROUP) {
        const bool is_whole = first + FS_INPUT_GROUP <= b->depth;
        for (int64_t i = 0; !is_whole && i < FS_INPUT_GROUP; i++) padded[i] = first + i < b->depth ? x[first + i] : 0;
        round_group(to, is_whole ? x + first : padded);
        to += FS_GROUP_HEAD + FS_INPUT_GROUP / DEPTHS_IN_WORD;
    }
}
