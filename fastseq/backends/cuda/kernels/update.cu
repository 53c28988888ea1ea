// The formulas are in contract.py.

KERNEL add_scaled(i64 count, float *y, const float *x, float factor) { FOR_EACH(i, count) y[i] += factor * x[i]; }

KERNEL scale(i64 count, float *x, float factor) { FOR_EACH(i, count) x[i] *= factor; }

// Adds to sums[slot]. In double, no float's square overflows.
KERNEL sum_squares(i64 count, const float *x, double *sums, i64 slot) {
    double sum = 0;
    FOR_EACH(i, count) sum += (double)x[i] * x[i];
    sum = block_sum(sum);
    if (threadIdx.x == 0) atomicAdd(&sums[slot], sum);
}

KERNEL adam_step(i64 count, float *param, float *m, float *v, const float *grad, float rate, float mean_gain,
                 float square_gain, float epsilon, float kept) {
    FOR_EACH(i, count) {
        m[i] += mean_gain * (grad[i] - m[i]);
        v[i] += square_gain * (grad[i] * grad[i] - v[i]);
        param[i] = kept * param[i] - rate * m[i] / (sqrtf(v[i]) + epsilon);
    }
}

KERNEL momentum_step(i64 count, float *param, float *v, const float *grad, float rate, float momentum, float v_gain,
                     float grad_gain) {
    FOR_EACH(i, count) {
        v[i] = momentum * v[i] - rate * grad[i];
        param[i] += v_gain * v[i] + grad_gain * grad[i];
    }
}

KERNEL rms_step(i64 count, float *param, float *h, const float *grad, float rate, float decay, float gain,
                float epsilon) {
    FOR_EACH(i, count) {
        h[i] = decay * h[i] + gain * grad[i] * grad[i];
        param[i] -= rate * grad[i] / (sqrtf(h[i]) + epsilon);
    }
}
