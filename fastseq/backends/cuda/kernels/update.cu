// The formulas are in contract.py.

KERNEL add_scaled(i64 count, float *y, const float *x, float factor) { FOR_EACH(i, count) y[i] += factor * x[i]; }

KERNEL scale(i64 count, float *x, float factor) { FOR_EACH(i, count) x[i] *= factor; }

// A row of the table that update.py makes.
struct Weight {
    i64 first_chunk, size;
    float *param, *grad, *mean, *square;
};

__device__ inline i64 owner_of(const Weight *weights, i64 count, i64 chunk) {
    i64 low = 0, high = count;
    while (high - low > 1) {
        const i64 middle = (low + high) / 2;
        if (weights[middle].first_chunk <= chunk) low = middle;
        else high = middle;
    }
    return low;
}

// Adds each array's sum of squares to its entry of sums. No float's square overflows a double.
KERNEL sum_squares(i64 rows, i64 width, const i64 *table, i64 arrays, double *sums) {
    const Weight *weights = (const Weight *)table;
    FOR_ROWS(chunk, rows) {
        const i64 owner = owner_of(weights, arrays, chunk);
        const Weight w = weights[owner];
        const i64 at = (chunk - w.first_chunk) * width;
        double sum = 0;
        FOR_COLUMNS(j, width) {
            if (at + j < w.size) sum += (double)w.param[at + j] * w.param[at + j];
        }
        sum = block_sum(sum);
        if (threadIdx.x == 0) atomicAdd(&sums[owner], sum);
    }
}

KERNEL update_all(i64 rows, i64 width, const i64 *table, i64 arrays, const float *rules, int kind) {
    enum { DECAY, DESCENT, MOMENTUM, RMS, ADAM };
    const Weight *weights = (const Weight *)table;
    FOR_ROWS(chunk, rows) {
        const i64 owner = owner_of(weights, arrays, chunk);
        const Weight w = weights[owner];
        const float *rule = rules + 5 * owner;
        const float kept = rule[0], lr = rule[1], first = rule[2], second = rule[3], third = rule[4];
        FOR_COLUMNS(j, width) {
            const i64 i = (chunk - w.first_chunk) * width + j;
            if (i >= w.size) break;
            const float grad = kind == DECAY ? 0 : w.grad[i];
            float change = -lr * grad;
            if (kind == MOMENTUM) {
                w.mean[i] = first * w.mean[i] - lr * grad;
                change = second * w.mean[i] + third * grad;
            } else if (kind == RMS) {
                w.mean[i] = first * w.mean[i] + second * grad * grad;
                change /= sqrtf(w.mean[i]) + third;
            } else if (kind == ADAM) {
                w.mean[i] += first * (grad - w.mean[i]);
                w.square[i] += second * (grad * grad - w.square[i]);
                change = -lr * w.mean[i] / (sqrtf(w.square[i]) + third);
            }
            w.param[i] = kept * w.param[i] + change;
        }
    }
}
