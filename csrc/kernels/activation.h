/* The sigmoid, and the activations as a matmul's epilogue applies them. */

static inline void sigmoid_row(float *out, const float *x, int64_t count) {
    FOR_VECTORS(i, left, count, { v_put(out + i, v_sigmoid(v_get(x + i, left)), left); });
}

/* Returns x s, where s = sigmoid(u), and its slope, given du/dx. */
FS_INLINE vec sigmoid_gated(vec x, vec u, vec x_du, vec *slope) {
    vec s = v_sigmoid(u);
    *slope = v_fma(v_mul(s, v_sub(v_set(1), s)), x_du, s);
    return v_mul(x, s);
}

/* (1 + tanh z) / 2 is sigmoid(2 z). Beyond 20 it is 0 or 1, and the cube could overflow. */
FS_INLINE vec gelu_tanh(vec x, vec *slope) {
    const float linear = 1.59576912f, cubic = 0.044715f * linear;
    vec near = v_max(v_set(-20), v_min(v_set(20), x)), square = v_mul(near, near);
    return sigmoid_gated(x, v_mul(near, v_fma(square, v_set(cubic), v_set(linear))),
                         v_mul(near, v_fma(square, v_set(3 * cubic), v_set(linear))), slope);
}

FS_INLINE vec gelu(vec x, vec *slope) {
    vec density, cdf = v_normal_cdf(x, &density);
    *slope = v_fma(x, density, cdf);
    return v_mul(x, cdf);
}

FS_INLINE void activate_row(float *c, float *slopes, int64_t cols, const fs_activation kind) {
    FOR_VECTORS(i, left, cols, {
        vec x = v_get(c + i, left), slope;
        x = kind == FS_GELU        ? gelu(x, &slope)
            : kind == FS_GELU_TANH ? gelu_tanh(x, &slope)
                                   : sigmoid_gated(x, x, x, &slope);
        v_put(c + i, x, left);
        if (slopes) v_put(slopes + i, slope, left);
    });
}

static void finish(const fs_epilogue *e, fs_rows c, int64_t rows, int64_t cols) {
    for (int64_t row = 0; row < rows; row++) {
        float *x = fs_at(c, row, 0), *slopes = e->slopes.data ? fs_at(e->slopes, row, 0) : NULL;
        if (e->shortcut.data) {
            const float *added = fs_at(e->shortcut, row, 0);
            FOR_VECTORS(i, left, cols, { v_put(x + i, v_add(v_get(x + i, left), v_get(added + i, left)), left); });
        }
        if (e->backward && e->activation == FS_RELU) {
            FOR_VECTORS(i, left, cols, {
                v_put(x + i, v_select(v_equal(v_get(slopes + i, left), v_set(0)), v_set(0), v_get(x + i, left)), left);
            });
        } else if (e->backward) {
            FOR_VECTORS(i, left, cols, { v_put(x + i, v_mul(v_get(x + i, left), v_get(slopes + i, left)), left); });
        } else if (e->activation == FS_RELU) {
            FOR_VECTORS(i, left, cols, { v_put(x + i, v_max(v_set(0), v_get(x + i, left)), left); });
        } else if (e->activation == FS_GELU) {
            activate_row(x, slopes, cols, FS_GELU);
        } else if (e->activation == FS_GELU_TANH) {
            activate_row(x, slopes, cols, FS_GELU_TANH);
        } else {
            activate_row(x, slopes, cols, FS_SWISH);
        }
    }
}
