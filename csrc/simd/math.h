/* Loop tails and elementary functions, written once with the SIMD primitives. Errors were measured against
 * float64. NaN passes through. */

/* Runs a body for each vector of a row, with `i` its start and `left` its length. The body is written
 * once and compiled twice: for whole vectors, where `left` is a constant, and for the tail. */
#define FOR_VECTORS(i, left, count, ...)             \
    do {                                             \
        const int64_t end_ = (count);                \
        int64_t i = 0;                               \
        for (; i + LANES <= end_; i += LANES) {      \
            const int64_t left = LANES;              \
            __VA_ARGS__                              \
        }                                            \
        if (i < end_) {                              \
            const int64_t left = (end_ - i) % LANES; \
            __VA_ARGS__                              \
        }                                            \
    } while (0)

/* Load and store the first `left` lanes, or all of them if there are fewer. */
FS_INLINE vec v_get(const float *p, int64_t left) { return left >= LANES ? v_load(p) : v_load_first(p, (int)left); }

FS_INLINE void v_put(float *p, vec x, int64_t left) {
    if (left >= LANES) v_store(p, x);
    else v_store_first(p, x, (int)left);
}

/* x, with `fill` in the lanes past the end of the row. */
FS_INLINE vec v_fill_tail(vec x, int64_t left, float fill) {
    return left >= LANES ? x : v_select(mask_from_bits((1u << left) - 1), x, v_set(fill));
}

/* Splits e^x into power * (1 + slope * rest) and returns slope. power is a power of two, or 0 at x = -88. */
FS_INLINE vec split_exp(vec x, vec *power, vec *rest) {
    const vec rounder = v_set(0x1.8p23f + 127); /* leaves round(x / ln 2) + 127 in the low bits */
    vec rounded = v_fma(x, v_set(1.44269504f), rounder);
    vec n = v_sub(rounded, rounder);
    *power = v_mantissa_to_exponent(rounded);
    vec r = v_fma(n, v_set(-0.693359375f), x); /* ln 2 in two parts, the first exact in a product */
    *rest = r = v_fma(n, v_set(2.12194440e-4f), r);
    vec p = v_fma(v_set(0.00831250788f), r, v_set(0.0418902733f)); /* minimax on |r| <= ln 2 / 2 */
    p = v_fma(p, r, v_set(0.166671151f));
    p = v_fma(p, r, v_set(0.499992307f));
    return v_fma(p, r, v_set(1));
}

/* For x <= 88. Relative error under 3e-7 for normal results; exactly 0 from -88 down to -inf. */
FS_INLINE vec v_exp(vec x) {
    vec power, rest, slope = split_exp(v_max(v_set(-88), x), &power, &rest);
    return v_mul(power, v_fma(slope, rest, v_set(1)));
}

/* Absolute error under 2e-7. */
FS_INLINE vec v_sigmoid(vec x) { return v_div(v_set(1), v_add(v_set(1), v_exp(v_min(v_set(88), v_sub(v_set(0), x))))); }

/* Relative error under 1e-6, near zero too, since e^2x - 1 is formed without cancelling. */
FS_INLINE vec v_tanh(vec x) {
    x = v_max(v_set(-10), v_min(v_set(10), x));
    vec power, rest, slope = split_exp(v_add(x, x), &power, &rest);
    vec expm1 = v_fma(power, v_mul(slope, rest), v_sub(power, v_set(1)));
    return v_div(expm1, v_add(expm1, v_set(2)));
}

/* (1 + erf(x / sqrt 2)) / 2, by Abramowitz and Stegun's 7.1.26, and its derivative. Absolute error under 4e-7. */
FS_INLINE vec v_normal_cdf(vec x, vec *density) {
    vec size = v_max(v_sub(v_set(0), x), x), bell = v_exp(v_mul(v_set(-0.5f), v_mul(x, x)));
    vec t = v_div(v_set(1), v_fma(size, v_set(0.231641888f), v_set(1)));
    vec p = v_fma(v_set(0.5307027145f), t, v_set(-0.7265760135f));
    p = v_fma(p, t, v_set(0.7107068705f));
    p = v_fma(p, t, v_set(-0.142248368f));
    p = v_fma(p, t, v_set(0.127414796f));
    vec tail = v_mul(v_mul(p, t), bell);
    *density = v_mul(bell, v_set(0.398942280f));
    return v_select(v_equal(size, x), v_sub(v_set(1), tail), tail);
}
