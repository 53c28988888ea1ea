/* Quantises a row of floats to the integers that quantized_matmul.h multiplies. Compilers vectorise these loops.
 *
 * Each group has its own scale, so a language model's few huge activations reduce only their neighbours' precision.
 */

/* Writes FS_GROUP_HEAD words, and then the integers. */
FS_INLINE void round_group(uint32_t *to, const float *x) {
    const float ROUNDER = 0x1.8p23f;                         /* adding it leaves the nearest integer in the low bits */
    int32_t bits[FS_INPUT_GROUP], largest_bits = 0x0d800000; /* 2^-100, so that it has an inverse */
    memcpy(bits, x, sizeof bits);
    FS_NOT_UNROLLED (i, FS_INPUT_GROUP) {
        const int32_t size =
            bits[i] & INT32_MAX; /* as integers, magnitudes keep their order, and NaN is the greatest */
        largest_bits = size > largest_bits ? size : largest_bits;
    }
    float largest;
    memcpy(&largest, &largest_bits, sizeof largest);
    const float stretch = 127 / largest, factor = largest / 127 + 0 * largest; /* an infinity gives NaN too */
    memcpy(to + FS_GROUP_FACTOR, &factor, sizeof factor);

    int8_t bytes[FS_INPUT_GROUP];
    uint32_t sum = 0;
    FS_NOT_UNROLLED (i, FS_INPUT_GROUP) {
        const float rounded = x[i] * stretch + ROUNDER;
        uint32_t low_bits;
        memcpy(&low_bits, &rounded, sizeof low_bits);
        bytes[i] = (int8_t)low_bits;
        sum += low_bits - 0x4b400000; /* the bits of ROUNDER */
    }
    to[FS_GROUP_START] = (0 - sum) * BYTE_BIAS;

    if (DEPTHS_IN_WORD == 2) {
        int16_t halves[FS_INPUT_GROUP];
        FS_NOT_UNROLLED (i, FS_INPUT_GROUP) halves[i] = bytes[i];
        memcpy(to + FS_GROUP_HEAD, halves, sizeof halves);
        return;
    }
    uint32_t words[FS_INPUT_GROUP / 4];
    memcpy(words, bytes, sizeof words);
    FS_NOT_UNROLLED (i, FS_INPUT_GROUP / 4) /* into the codes' order: 0, 2, 1, 3 */
        to[FS_GROUP_HEAD + i] = (words[i] & 0xff0000ff) | (words[i] >> 8 & 0xff00) | (words[i] << 8 & 0xff0000);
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
