/* Applies RoPE to one row. Both halves of a head are read before either is written, so out may be x. */

static void rotate_row(const fs_rotation *r, const float *cos_sin, const float *x, float *out) {
    const int64_t half = r->half_width;
    const vec sign = v_set(r->inverse ? -1.0f : 1.0f);
    for (int64_t head = r->heads; head > 0; head--, x += 2 * half, out += 2 * half) {
        FOR_VECTORS(i, left, half, {
            const vec cosine = v_get(cos_sin + i, left), sine = v_mul(sign, v_get(cos_sin + half + i, left));
            const vec a = v_get(x + i, left), b = v_get(x + half + i, left);
            v_put(out + i, v_sub(v_mul(a, cosine), v_mul(b, sine)), left);
            v_put(out + half + i, v_add(v_mul(b, cosine), v_mul(a, sine)), left);
        });
    }
}
