/* Element-wise passes over parameters and gradients. */

static void add_scaled(float *y, const float *x, float factor, int64_t count) {
    FOR_VECTORS(i, left, count, {
        prefetch_later(address_of(x, i + STREAM_AHEAD));
        prefetch_later(address_of(y, i + STREAM_AHEAD));
        v_put(y + i, v_fma(v_set(factor), v_get(x + i, left), v_get(y + i, left)), left);
    });
}

/* out may be x. */
static void scale_and_shift(float *out, const float *x, float factor, float offset, int64_t count) {
    FOR_VECTORS(i, left, count, {
        prefetch_later(address_of(x, i + STREAM_AHEAD));
        v_put(out + i, v_fma(v_set(factor), v_get(x + i, left), v_set(offset)), left);
    });
}

/* One accumulator is enough, since the loads limit the speed, not the multiply-adds. */
static float sum_squares(const float *x, int64_t count) {
    vec sum = v_set(0);
    FOR_VECTORS(i, left, count, {
        prefetch_later(address_of(x, i + STREAM_AHEAD));
        vec value = v_get(x + i, left);
        sum = v_fma(value, value, sum);
    });
    return v_sum_lanes(sum);
}

static void adam_step(const fs_adam *adam, float *param, const float *grad, float *mean, float *square, int64_t count) {
    const vec mean_gain = v_set(adam->mean_gain), square_gain = v_set(adam->square_gain);
    const vec descent = v_set(-adam->lr), epsilon = v_set(adam->epsilon), kept = v_set(adam->kept);
    FOR_VECTORS(i, left, count, {
        vec g = v_get(grad + i, left), m = v_get(mean + i, left), v = v_get(square + i, left);
        m = v_fma(mean_gain, v_sub(g, m), m);
        v = v_fma(square_gain, v_sub(v_mul(g, g), v), v);
        v_put(mean + i, m, left);
        v_put(square + i, v, left);
        v_put(param + i, v_fma(descent, v_div(m, v_add(v_sqrt(v), epsilon)), v_mul(kept, v_get(param + i, left))),
              left);
    });
}

static void momentum_step(const fs_momentum *rule, float *param, const float *grad, float *velocity, int64_t count) {
    const vec descent = v_set(-rule->lr), momentum = v_set(rule->momentum);
    const vec velocity_gain = v_set(rule->velocity_gain), grad_gain = v_set(rule->grad_gain);
    FOR_VECTORS(i, left, count, {
        vec g = v_get(grad + i, left), v = v_fma(momentum, v_get(velocity + i, left), v_mul(descent, g));
        v_put(velocity + i, v, left);
        v_put(param + i, v_add(v_get(param + i, left), v_fma(velocity_gain, v, v_mul(grad_gain, g))), left);
    });
}

static void rms_step(const fs_rms *rule, float *param, const float *grad, float *square, int64_t count) {
    const vec descent = v_set(-rule->lr), decay = v_set(rule->decay);
    const vec gain = v_set(rule->gain), epsilon = v_set(rule->epsilon);
    FOR_VECTORS(i, left, count, {
        vec g = v_get(grad + i, left), h = v_fma(v_mul(gain, g), g, v_mul(decay, v_get(square + i, left)));
        v_put(square + i, h, left);
        v_put(param + i, v_fma(descent, v_div(g, v_add(v_sqrt(h), epsilon)), v_get(param + i, left)), left);
    });
}
