// Each kernel runs one step t of a cell, with one element for each of the N x H units.
//
// The caller's hs and dhs are (N, T, H). The other arrays are time-major. gates (T, N, G H) holds x Wx + b on entry and
// the activated gates on exit. The states h and c (T + 1, N, H) begin with the initial state. from_h is this step's h
// Wh, and carried is the gradient that the next step's gates sent back through Wh. Past a sequence's length, all
// gradients are zero.

#define STEP i64 count, i64 H, i64 T, i64 t, const i64 *lengths
#define UNIT(G)                                                                           \
    const i64 n = i / H, now = t * count + i, unit = n * G * H + i % H;                   \
    const i64 gate = t * count * G + unit, callers = (n * T + t) * H + i % H;             \
    const bool real = !lengths || t < lengths[n];                                         \
    (void)now, (void)gate, (void)callers, (void)real

KERNEL tanh_forward(STEP, const float *gates, const float *from_h, float *h, float *hs) {
    FOR_EACH(i, count) {
        UNIT(1);
        h[now + count] = real ? tanhf(gates[gate] + from_h[unit]) : h[now];
        hs[callers] = real ? h[now + count] : 0;
    }
}

KERNEL tanh_backward(STEP, const float *h, const float *dhs, const float *carried, float *dgates) {
    FOR_EACH(i, count) {
        UNIT(1);
        dgates[gate] = real ? (dhs[callers] + carried[i]) * (1 - h[now + count] * h[now + count]) : 0;
    }
}

KERNEL lstm_forward(STEP, float *gates, const float *from_h, float *h, float *c, float *hs) {
    FOR_EACH(i, count) {
        UNIT(4);
        const float f = gates[gate] = logistic(gates[gate] + from_h[unit]);
        const float g = gates[gate + H] = tanhf(gates[gate + H] + from_h[unit + H]);
        const float in = gates[gate + 2 * H] = logistic(gates[gate + 2 * H] + from_h[unit + 2 * H]);
        const float o = gates[gate + 3 * H] = logistic(gates[gate + 3 * H] + from_h[unit + 3 * H]);
        c[now + count] = real ? f * c[now] + g * in : c[now];
        h[now + count] = real ? o * tanhf(c[now + count]) : h[now];
        hs[callers] = real ? h[now + count] : 0;
    }
}

// dc (N, H) is propagated back one step.
KERNEL lstm_backward(STEP, const float *gates, const float *c, const float *dhs, const float *carried, float *dc,
                     float *dgates) {
    FOR_EACH(i, count) {
        UNIT(4);
        const float f = gates[gate], g = gates[gate + H], in = gates[gate + 2 * H], o = gates[gate + 3 * H];
        const float dh = real ? dhs[callers] + carried[i] : 0, tanh_c = tanhf(c[now + count]);
        const float dcell = dc[i] + dh * o * (1 - tanh_c * tanh_c);
        dgates[gate] = dcell * c[now] * f * (1 - f);
        dgates[gate + H] = dcell * in * (1 - g * g);
        dgates[gate + 2 * H] = dcell * g * in * (1 - in);
        dgates[gate + 3 * H] = dh * tanh_c * o * (1 - o);
        dc[i] = dcell * f;
    }
}

// The GRU resets h before the candidate's matmul, so each pass has two stages. Here from_h is (N, 2 H).
KERNEL gru_gates_forward(STEP, float *gates, const float *from_h, const float *h, float *reset_h) {
    FOR_EACH(i, count) {
        UNIT(3);
        gates[gate] = logistic(gates[gate] + from_h[unit - n * H]);
        gates[gate + H] = logistic(gates[gate + H] + from_h[unit - n * H + H]);
        reset_h[now] = gates[gate + H] * h[now];
    }
}

KERNEL gru_candidate_forward(STEP, float *gates, const float *from_reset_h, float *h, float *hs) {
    FOR_EACH(i, count) {
        UNIT(3);
        const float candidate = gates[gate + 2 * H] = tanhf(gates[gate + 2 * H] + from_reset_h[i]);
        h[now + count] = real ? h[now] + gates[gate] * (candidate - h[now]) : h[now];
        hs[callers] = real ? h[now + count] : 0;
    }
}

// direct (N, H) is the part of h's gradient that does not pass through Wh. dzr is (T, N, 2 H).
KERNEL gru_candidate_backward(STEP, const float *gates, const float *h, const float *dhs, const float *carried,
                              float *direct, float *dzr, float *dcandidates) {
    FOR_EACH(i, count) {
        UNIT(3);
        const float z = gates[gate], candidate = gates[gate + 2 * H];
        const float dh = real ? dhs[callers] + carried[i] + direct[i] : 0;
        dcandidates[now] = dh * z * (1 - candidate * candidate);
        dzr[2 * now - i % H] = dh * (candidate - h[now]) * z * (1 - z);
        direct[i] = dh * (1 - z);
    }
}

KERNEL gru_gates_backward(STEP, const float *gates, const float *h, const float *dreset_h, float *direct, float *dzr) {
    FOR_EACH(i, count) {
        UNIT(3);
        const float r = gates[gate + H];
        dzr[2 * now - i % H + H] = dreset_h[i] * h[now] * r * (1 - r);
        direct[i] += dreset_h[i] * r;
    }
}
