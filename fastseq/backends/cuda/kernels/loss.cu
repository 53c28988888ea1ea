// Softmax and its cross-entropy, over rows of logits. A label outside the classes is ignored.

KERNEL sigmoid(i64 count, const float *x, float *out) { FOR_EACH(i, count) out[i] = logistic(x[i]); }

KERNEL softmax(i64 rows, i64 width, const float *logits, float *out) {
    FOR_ROWS(row, rows) {
        float top, total;
        softmax_stats(logits + row * width, width, top, total);
        FOR_COLUMNS(j, width) out[row * width + j] = expf(logits[row * width + j] - top) / total;
    }
}

// Each round finds the largest logit that ranks after the last one found. A row with NaN gives NaN.
KERNEL likeliest(i64 rows, i64 width, i64 wanted, const float *logits, float *log_probs, i64 *ids) {
    FOR_ROWS(row, rows) {
        const float *x = logits + row * width;
        float top, total, last = -MINUS_INFINITY;
        softmax_stats(x, width, top, total);
        for (i64 rank = 0, last_id = -1; rank < wanted; rank++) {
            float best = MINUS_INFINITY;
            i64 best_id = width;
            FOR_COLUMNS(j, width) {
                const bool later = x[j] < last || (x[j] == last && j > last_id);
                if (later && (x[j] > best || best_id == width)) best = x[j], best_id = j;
            }
            last = block_max(best);
            last_id = -block_max(best == last ? -best_id : -width);
            if (threadIdx.x > 0) continue;
            log_probs[row * wanted + rank] = last - top - logf(total);
            ids[row * wanted + rank] = last_id < width ? last_id : 0;
        }
    }
}

// stats is (rows, 2).
KERNEL loss_forward(i64 rows, i64 width, const float *logits, const i64 *labels, float smoothing, float *stats,
                    double *losses) {
    FOR_ROWS(row, rows) {
        const float *x = logits + row * width;
        float top = 0, total = 1, loss = 0;
        if (labels[row] >= 0 && labels[row] < width) {
            softmax_stats(x, width, top, total);
            loss = logf(total) + (1 - smoothing) * (top - x[labels[row]]);
            if (smoothing > 0) {  // avoids 0 * inf, since a logit may be -inf
                float gaps = 0;
                FOR_COLUMNS(j, width) gaps += top - x[j];
                loss += smoothing * block_sum(gaps) / width;
            }
        }
        if (threadIdx.x == 0) stats[2 * row] = top, stats[2 * row + 1] = total, losses[row] = loss;
    }
}

// `*counted` is how many rows the mean is over.
KERNEL loss_backward(i64 count, i64 width, const float *logits, const i64 *labels, float smoothing, const float *stats,
                     float dloss, const i64 *counted, float *gradient) {
    FOR_EACH(i, count) {
        const i64 row = i / width, label = labels[row];
        const float target = smoothing / width + (i % width == label ? 1 - smoothing : 0);
        const float error = expf(logits[i] - stats[2 * row]) / stats[2 * row + 1] - target;
        gradient[i] = label >= 0 && label < width ? error * (dloss / *counted) : 0;
    }
}
