/* A row of floats, as the integers that quantized_product.h multiplies. Compilers make vectors of these loops.
 *
 * Each group has a factor of its own, so a language model's few huge activations cost only their neighbours' digits.
 */

/* -> FS_GROUP_HEAD words, then the integers */
FS_INLINE void round_group(uint32_t *to, const float *x, const int group) {
    const float ROUNDER = 0x1.8p23f; /* adding it leaves the nearest integer in the low bits */
    int32_t bits[FS_GROUP_OF_8_BITS], largest_bits = 0x0d800000; /* 2^-100, so that it has an inverse */
    memcpy(bits, x, (size_t)group * sizeof *x);
    FS_NOT_UNROLLED (i, group) {
        const int32_t size = bits[i] & INT32_MAX; /* as integers, sizes keep their order, and NaN is the greatest */
        largest_bits = size > largest_bits ? size : largest_bits;
    }
    float largest;
    memcpy(&largest, &largest_bits, sizeof largest);
    const float stretch = 127 / largest, factor = largest / 127 + 0 * largest; /* an infinity gives NaN too */
    memcpy(to + FS_GROUP_FACTOR, &factor, sizeof factor);

    int8_t bytes[FS_GROUP_OF_8_BITS];
    uint32_t sum = 0;
    FS_NOT_UNROLLED (i, group) {
        const float rounded = x[i] * stretch + ROUNDER;
        uint32_t low_bits;
        memcpy(&low_bits, &rounded, sizeof low_bits);
        bytes[i] = (int8_t)low_bits;
        sum += low_bits - 0x4b400000; /* ROUNDER's own */
    }
    to[FS_GROUP_START] = (0 - sum) * BYTE_BIAS;

    if (DEPTHS_IN_WORD == 2) {
        int16_t halves[FS_GROUP_OF_8_BITS];
        FS_NOT_UNROLLED (i, group) halves[i] = bytes[i];
        memcpy(to + FS_GROUP_HEAD, halves, (size_t)group * sizeof *halves);
        return;
    }
    uint32_t words[FS_GROUP_OF_8_BITS / 4];
    memcpy(words, bytes, (size_t)group);
    FS_NOT_UNROLLED (i, group / 4) /* into the codes' order: 0, 2, 1, 3 */
        to[FS_GROUP_HEAD + i] = (words[i] & 0xff0000ff) | (words[i] >> 8 & 0xff00) | (words[i] << 8 & 0xff0000);
}

static void round_row(uint32_t *to, const float *x, const fs_quantized *b) {
    const int64_t group = fs_group_depth(b->bits);
    float padded[FS_GROUP_OF_8_BITS];
    for (int64_t first = 0; first < b->groups * group; first += group, to += FS_GROUP_HEAD + group / DEPTHS_IN_WORD) {
        const bool is_whole = first + group <= b->depth;
        for (int64_t i = 0; !is_whole && i < group; i++) padded[i] = first + i < b->depth ? x[first + i] : 0;
        if (b->bits == 4) round_group(to, is_whole ? x + first : padded, FS_GROUP_OF_4_BITS);
        else round_group(to, is_whole ? x + first : padded, FS_GROUP_OF_8_BITS);
    }
}
