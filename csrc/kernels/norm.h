/* One row of dropout, residual and norm. Its few passes all run within the level 1 cache. */

/* Writes x minus its mean, and returns the sum of the squares of the result. */
FS_INLINE float centre(float *out, const float *x, int64_t width) {
    /* The first element is subtracted, so that a large offset costs no precision and a constant row gives zeros. */
    const vec origin = v_set(x[0]);
    vec sum = v_set(0), squares = v_set(0);
    FOR_VECTORS(i, left, width, { sum = v_add(sum, v_fill_tail(v_sub(v_get(x + i, left), origin), left, 0)); });
    const vec mean = v_set(v_sum_lanes(sum) / (float)width);
    FOR_VECTORS(i, left, width, {
        vec centred = v_fill_tail(v_sub(v_sub(v_get(x + i, left), origin), mean), left, 0);
        v_put(out + i, centred, left);
        squares = v_fma(centred, centred, squares);
    });
    return v_sum_lanes(squares);
}

static void add_norm_row(const fs_add_norm *n, int64_t row, const float *x, const float *branch, float *total,
                         float *out) {
    const int64_t width = n->width;
    float *normal = n->normal ? n->normal + row * width : out; /* with nothing to save, the passes work in out */
    if (branch) {
        float *sum = total ? total : normal;
        if (n->dropout.threshold) dropout_row(&n->dropout, row, branch, width, sum), branch = sum;
        FOR_VECTORS(i, left, width, { v_put(sum + i, v_add(v_get(x + i, left), v_get(branch + i, left)), left); });
        x = sum;
    }
    if (!n->gamma) return;

    const float squares = n->centred ? centre(normal, x, width) : sum_squares(x, width);
    const float scale = 1 / sqrtf(squares / (float)width + n->epsilon);
    if (n->scales) n->scales[row] = scale;
    const float *deviation = n->centred ? normal : x, *gamma = n->gamma, *beta = n->beta;
    FOR_VECTORS(i, left, width, {
        vec value = v_mul(v_get(deviation + i, left), v_set(scale));
        v_put(normal + i, value, left);
        v_put(out + i, v_fma(value, v_get(gamma + i, left), beta ? v_get(beta + i, left) : v_set(0)), left);
    });
}

/* Adds to dgamma and dbeta, either of which may be NULL. */
static void add_norm_row_backward(const fs_add_norm *n, int64_t row, const float *dout, const float *dtotal, float *dx,
                                  float *dgamma, float *dbeta) {
    const int64_t width = n->width;
    const float *normal = n->normal + row * width, *gamma = n->gamma;
    vec sum = v_set(0), along = v_set(0);
    FOR_VECTORS(i, left, width, {
        vec d = v_get(dout + i, left), value = v_get(normal + i, left), dnormal = v_mul(d, v_get(gamma + i, left));
        if (dgamma) v_put(dgamma + i, v_fma(d, value, v_get(dgamma + i, left)), left);
        if (dbeta) v_put(dbeta + i, v_add(d, v_get(dbeta + i, left)), left);
        sum = v_add(sum, dnormal);
        along = v_fma(dnormal, value, along);
    });
    const vec offset = v_set(n->centred ? -v_sum_lanes(sum) / (float)width : 0);
    const vec slope = v_set(-v_sum_lanes(along) / (float)width);
    const vec scale = v_set(n->scales[row]);
    FOR_VECTORS(i, left, width, {
        /* This must be rounded as it was in the sum, or a large scale would magnify the difference. */
        vec dnormal = v_mul(v_get(dout + i, left), v_get(gamma + i, left));
        vec d = v_add(dnormal, v_fma(slope, v_get(normal + i, left), offset));
        v_put(dx + i, v_fma(scale, d, dtotal ? v_get(dtotal + i, left) : v_set(0)), left);
    });
}
