/* The elementwise functions. Each is written once, as NAME_with_slope, and named once, in FUNCTIONS. The loops below,
 * the binding and the tests take it from there. A slope or a value that a loop does not use is compiled away.
 */

#define FUNCTIONS(F) F(relu) F(gelu) F(gelu_tanh) F(swish) F(tanh)

/* This far from zero, every smooth variant of ReLU equals ReLU. Their formulas would turn an infinity into NaN. */
enum { SATURATED = 100 };

FS_INLINE vec bounded(vec x) { return v_max(v_set(-SATURATED), v_min(v_set(SATURATED), x)); }
FS_INLINE vec unbounded(vec x, vec y) { return v_select(v_equal(v_max(v_set(SATURATED), x), x), x, y); }

FS_INLINE vec relu_with_slope(vec x, vec *slope) {
    const vec y = v_max(v_set(0), x);
    *slope = v_select(v_equal(y, v_set(0)), v_set(0), v_set(1));
    return y;
}

FS_INLINE vec gelu_with_slope(vec x, vec *slope) { return unbounded(x, gelu(bounded(x), slope)); }
FS_INLINE vec gelu_tanh_with_slope(vec x, vec *slope) { return unbounded(x, gelu_tanh(bounded(x), slope)); }

FS_INLINE vec swish_with_slope(vec x, vec *slope) {
    const vec near = bounded(x);
    return unbounded(x, sigmoid_gated(near, near, near, slope));
}

FS_INLINE vec tanh_with_slope(vec x, vec *slope) {
    const vec y = v_tanh(x);
    *slope = v_sub(v_set(1), v_mul(y, y));
    return y;
}

/* ---- The loops; fs_function_kernels says what they compute. ---- */

#define DEFINE_LOOPS(name)                                                                                             \
    static void name##_run(const float *x, const float *factors, int64_t count, float *out) {                          \
        FOR_VECTORS(i, left, count, {                                                                                  \
            vec slope, y = name##_with_slope(v_get(x + i, left), &slope);                                              \
            v_put(out + i, factors ? v_mul(y, v_get(factors + i, left)) : y, left);                                    \
        });                                                                                                            \
    }                                                                                                                  \
    static void name##_run_backward(const float *x, const float *factors, int64_t count, const float *dout, float *dx, \
                                    float *dfactors) {                                                                 \
        FOR_VECTORS(i, left, count, {                                                                                  \
            vec slope, y = name##_with_slope(v_get(x + i, left), &slope), d = v_get(dout + i, left);                   \
            if (factors) v_put(dfactors + i, v_mul(d, y), left);                                                       \
            d = v_mul(d, slope);                                                                                       \
            v_put(dx + i, factors ? v_mul(d, v_get(factors + i, left)) : d, left);                                     \
        });                                                                                                            \
    }
FUNCTIONS(DEFINE_LOOPS)

#define TABLE_ENTRY(name) {#name, name##_run, name##_run_backward},
static const fs_function_kernels function_kernels[] = {FUNCTIONS(TABLE_ENTRY){NULL, NULL, NULL}};
