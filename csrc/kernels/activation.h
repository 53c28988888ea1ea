/* Element-wise functions. */

static void sigmoid_row(float *out, const float *x, int64_t count) {
    FOR_VECTORS(i, left, count, { v_put(out + i, v_sigmoid(v_get(x + i, left)), left); });
}
