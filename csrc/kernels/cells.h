/* The element-wise half of a recurrent step. */

FS_INLINE vec tanh_slope(vec y) { return v_sub(v_set(1), v_mul(y, y)); }
FS_INLINE vec sigmoid_slope(vec y) { return v_mul(y, v_sub(v_set(1), y)); }

/* The vector of units that a cell is working on. */
typedef struct {
    int64_t row, unit, left;
} unit_vector;

#define FOR_UNITS(at, step)                             \
    for (int64_t row_ = 0; row_ < (step)->rows; row_++) \
        for (unit_vector at = {row_, 0, (step)->units}; at.left > 0; at.unit += LANES, at.left -= LANES)

FS_INLINE vec get(fs_rows x, unit_vector at) { return v_get(fs_at(x, at.row, at.unit), at.left); }
FS_INLINE void put(fs_rows x, unit_vector at, vec value) { v_put(fs_at(x, at.row, at.unit), value, at.left); }
FS_INLINE fs_rows gate(const fs_cell_step *s, int index) { return fs_rows_from(s->gates, 0, index * s->gate_stride); }
FS_INLINE fs_rows dgate(const fs_cell_step *s, int index) { return fs_rows_from(s->dgates, 0, index * s->gate_stride); }

/* x Wx + b + h Wh for one gate, whose h Wh starts at `column` of the panel. */
FS_INLINE vec gate_input(const fs_cell_step *s, int index, int column, unit_vector at) {
    return v_add(get(gate(s, index), at), v_load(fs_at(s->recurrent, at.row, column + at.unit)));
}

FS_INLINE void put_h(const fs_cell_step *s, unit_vector at, vec h) {
    put(s->h, at, h);
    put(s->h_after, at, h);
}

/* Returns dh, the sum of the gradients from the layer above and from the next step. */
FS_INLINE vec get_dh(const fs_cell_step *s, unit_vector at) { return v_add(get(s->h, at), get(s->recurrent, at)); }

/* ---- h = tanh(x Wx + b + h Wh) ---- */

static void tanh_forward(const fs_cell_step *s) {
    FOR_UNITS(at, s) {
        vec h = v_tanh(gate_input(s, 0, 0, at));
        put(s->gates, at, h);
        put_h(s, at, h);
    }
}

static void tanh_backward(const fs_cell_step *s) {
    FOR_UNITS(at, s) put(s->dgates, at, v_mul(get_dh(s, at), tanh_slope(get(s->gates, at))));
}

/* ---- c = f c + g i; h = o tanh(c) ---- */

enum { LSTM_F, LSTM_G, LSTM_I, LSTM_O, LSTM_GATES };

FS_INLINE vec next_c(vec f, vec g, vec i, vec c) { return v_fma(f, c, v_mul(g, i)); }

/* Several rows are read before any is written. The processor confuses addresses a multiple of 4,096 bytes apart (4K
 * aliasing), so each load would otherwise wait for the whole previous row. */
static void lstm_forward(const fs_cell_step *step) {
    enum { ROWS = 16 };
    const fs_cell_step local = *step, *s = &local; /* a vector store could alias the original */
    vec y[ROWS][LSTM_GATES], c[ROWS];
    for (int64_t first = 0; first < s->rows; first += ROWS) {
        const int64_t rows = fs_min(ROWS, s->rows - first);
        FOR_VECTORS(unit, left, s->units, {
            for (int64_t i = 0; i < rows; i++) {
                const unit_vector at = {first + i, unit, left};
                FS_UNROLLED (g, LSTM_GATES) y[i][g] = gate_input(s, g, g * (FS_PANEL / LSTM_GATES), at);
                c[i] = get(s->memory, at);
            }
            for (int64_t i = 0; i < rows; i++)
                FS_UNROLLED (g, LSTM_GATES) {
                    y[i][g] = g == LSTM_G ? v_tanh(y[i][g]) : v_sigmoid(y[i][g]);
                    put(gate(s, g), (unit_vector){first + i, unit, left}, y[i][g]);
                }
            for (int64_t i = 0; i < rows; i++) {
                const unit_vector at = {first + i, unit, left};
                const vec c_after = next_c(y[i][LSTM_F], y[i][LSTM_G], y[i][LSTM_I], c[i]);
                put(s->c_after, at, c_after);
                put_h(s, at, v_mul(y[i][LSTM_O], v_tanh(c_after)));
            }
        });
    }
}

static void lstm_backward(const fs_cell_step *step) {
    const fs_cell_step local = *step, *s = &local;
    FOR_UNITS(at, s) {
        vec f = get(gate(s, LSTM_F), at), g = get(gate(s, LSTM_G), at);
        vec i = get(gate(s, LSTM_I), at), o = get(gate(s, LSTM_O), at);
        vec c_before = get(s->memory, at), tanh_c = v_tanh(next_c(f, g, i, c_before));

        vec dh = get_dh(s, at), dc = v_fma(v_mul(dh, o), tanh_slope(tanh_c), get(s->carried, at));
        put(dgate(s, LSTM_F), at, v_mul(v_mul(dc, c_before), sigmoid_slope(f)));
        put(dgate(s, LSTM_G), at, v_mul(v_mul(dc, i), tanh_slope(g)));
        put(dgate(s, LSTM_I), at, v_mul(v_mul(dc, g), sigmoid_slope(i)));
        put(dgate(s, LSTM_O), at, v_mul(v_mul(dh, tanh_c), sigmoid_slope(o)));
        put(s->carried, at, v_mul(dc, f));
    }
}

/* ---- candidate = tanh(x Wx + b + (r h) Wh); h = h + z (candidate - h) ---- */

enum { GRU_Z, GRU_R, GRU_CANDIDATE };

static void gru_gates_forward(const fs_cell_step *s) {
    FOR_UNITS(at, s) {
        vec z = v_sigmoid(gate_input(s, GRU_Z, 0, at)), r = v_sigmoid(gate_input(s, GRU_R, FS_PANEL / 2, at));
        put(gate(s, GRU_Z), at, z);
        put(gate(s, GRU_R), at, r);
        put(s->memory, at, v_mul(r, get(s->h_before, at)));
    }
}

static void gru_blend_forward(const fs_cell_step *s) {
    FOR_UNITS(at, s) {
        vec candidate = v_tanh(gate_input(s, GRU_CANDIDATE, 0, at)), h = get(s->h_before, at);
        put(gate(s, GRU_CANDIDATE), at, candidate);
        put_h(s, at, v_fma(get(gate(s, GRU_Z), at), v_sub(candidate, h), h));
    }
}

static void gru_blend_backward(const fs_cell_step *s) {
    FOR_UNITS(at, s) {
        vec z = get(gate(s, GRU_Z), at), candidate = get(gate(s, GRU_CANDIDATE), at);
        vec dh = v_add(get_dh(s, at), get(s->carried, at));
        put(dgate(s, GRU_Z), at, v_mul(v_mul(dh, v_sub(candidate, get(s->h_before, at))), sigmoid_slope(z)));
        put(dgate(s, GRU_CANDIDATE), at, v_mul(v_mul(dh, z), tanh_slope(candidate)));
        put(s->carried, at, v_mul(dh, v_sub(v_set(1), z)));
    }
}

/* Here the matmul's result is the gradient of r h. */
static void gru_reset_backward(const fs_cell_step *s) {
    FOR_UNITS(at, s) {
        vec r = get(gate(s, GRU_R), at), drh = get(s->recurrent, at);
        put(dgate(s, GRU_R), at, v_mul(v_mul(drh, get(s->h_before, at)), sigmoid_slope(r)));
        put(s->carried, at, v_fma(drh, r, get(s->carried, at)));
    }
}
