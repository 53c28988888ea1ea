/* The element-wise half of a recurrent step. */

FS_INLINE vec tanh_slope(vec y) { return v_sub(v_set(1), v_mul(y, y)); }
FS_INLINE vec sigmoid_slope(vec y) { return v_mul(y, v_sub(v_set(1), y)); }

/* h = tanh(x Wx + b + h Wh) */
static void tanh_forward(const fs_cell_step *s) {
    for (int64_t n = 0; n < s->rows; n++) {
        for (int64_t u = 0; u < s->units; u += LANES) {
            int64_t left = s->units - u;
            vec h = v_tanh(v_add(v_get(fs_at(s->gates, n, u), left), v_get(fs_at(s->recurrent, n, u), left)));
            v_put(fs_at(s->gates, n, u), h, left);
            v_put(fs_at(s->h, n, u), h, left);
        }
    }
}

static void tanh_backward(const fs_cell_step *s) {
    for (int64_t n = 0; n < s->rows; n++) {
        for (int64_t u = 0; u < s->units; u += LANES) {
            int64_t left = s->units - u;
            vec dh = v_add(v_get(fs_at(s->h, n, u), left), v_get(fs_at(s->recurrent, n, u), left));
            v_put(fs_at(s->dgates, n, u), v_mul(dh, tanh_slope(v_get(fs_at(s->gates, n, u), left))), left);
        }
    }
}

enum { FORGET, CANDIDATE, INPUT, OUTPUT, LSTM_GATES }; /* the book's order: f, g, i, o */

/* c = f c + g i; h = o tanh(c) */
static void lstm_forward(const fs_cell_step *s) {
    const int64_t H = s->gate_stride;
    for (int64_t n = 0; n < s->rows; n++) {
        for (int64_t u = 0; u < s->units; u += LANES) {
            int64_t left = s->units - u;
            float *gates = fs_at(s->gates, n, u), *memory = fs_at(s->memory, n, u);
            vec gate[LSTM_GATES];
            FS_UNROLLED (g, LSTM_GATES) {
                vec x =
                    v_add(v_get(gates + g * H, left), v_load(fs_at(s->recurrent, n, g * (FS_PANEL / LSTM_GATES) + u)));
                gate[g] = g == CANDIDATE ? v_tanh(x) : v_sigmoid(x);
            }
            vec c = v_fma(gate[FORGET], v_get(memory, left), v_mul(gate[CANDIDATE], gate[INPUT]));
            FS_UNROLLED (g, LSTM_GATES) v_put(gates + g * H, gate[g], left);
            v_put(memory + H, c, left);
            v_put(fs_at(s->h, n, u), v_mul(gate[OUTPUT], v_tanh(c)), left);
        }
    }
}

static void lstm_backward(const fs_cell_step *s) {
    const int64_t H = s->gate_stride;
    for (int64_t n = 0; n < s->rows; n++) {
        for (int64_t u = 0; u < s->units; u += LANES) {
            int64_t left = s->units - u;
            const float *gates = fs_at(s->gates, n, u), *memory = fs_at(s->memory, n, u);
            float *dgates = fs_at(s->dgates, n, u), *dmemory = fs_at(s->dmemory, n, u);
            vec f = v_get(gates + FORGET * H, left), g = v_get(gates + CANDIDATE * H, left);
            vec i = v_get(gates + INPUT * H, left), o = v_get(gates + OUTPUT * H, left);
            vec c_before = v_get(memory, left), tanh_c = v_tanh(v_get(memory + H, left));

            vec dh = v_add(v_get(fs_at(s->h, n, u), left), v_get(fs_at(s->recurrent, n, u), left));
            vec dc = v_fma(v_mul(dh, o), tanh_slope(tanh_c), v_get(dmemory, left));
            v_put(dgates + FORGET * H, v_mul(v_mul(dc, c_before), sigmoid_slope(f)), left);
            v_put(dgates + CANDIDATE * H, v_mul(v_mul(dc, i), tanh_slope(g)), left);
            v_put(dgates + INPUT * H, v_mul(v_mul(dc, g), sigmoid_slope(i)), left);
            v_put(dgates + OUTPUT * H, v_mul(v_mul(dh, tanh_c), sigmoid_slope(o)), left);
            v_put(dmemory, v_mul(dc, f), left);
        }
    }
}
