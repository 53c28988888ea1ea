/* Plain loops in float64, for arrays so small that NumPy would spend its time on overhead. All are C-ordered. */
#include <math.h>

#include "runtime/runtime.h"

void fs_doubles_affine(const double *x, const double *W, const double *b, double *y, int64_t R, int64_t D, int64_t H) {
    for (int64_t r = 0; r < R; r++, x += D, y += H)
        for (int64_t h = 0; h < H; h++) {
            double sum = 0;
            for (int64_t d = 0; d < D; d++) sum += x[d] * W[d * H + h];
            y[h] = b ? sum + b[h] : sum;
        }
}

void fs_doubles_affine_backward(const double *x, const double *W, const double *dy, double *dx, double *dW, double *db,
                                int64_t R, int64_t D, int64_t H) {
    for (int64_t r = 0; r < R; r++)
        for (int64_t d = 0; d < D; d++) {
            double sum = 0;
            for (int64_t h = 0; h < H; h++) sum += dy[r * H + h] * W[d * H + h];
            dx[r * D + d] = sum;
        }
    for (int64_t d = 0; dW && d < D; d++)
        for (int64_t h = 0; h < H; h++) {
            double sum = 0;
            for (int64_t r = 0; r < R; r++) sum += x[r * D + d] * dy[r * H + h];
            dW[d * H + h] = sum;
        }
    for (int64_t h = 0; db && h < H; h++) {
        double sum = 0;
        for (int64_t r = 0; r < R; r++) sum += dy[r * H + h];
        db[h] = sum;
    }
}

void fs_doubles_sigmoid(const double *x, double *y, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        const double small = exp(-fabs(x[i]));
        y[i] = (x[i] > 0 ? 1 : small) / (1 + small);
    }
}

double fs_doubles_loss(const double *logits, const int64_t *labels, double *slopes, int64_t R, int64_t V) {
    int64_t counted = 0;
    for (int64_t r = 0; r < R; r++) counted += labels[r] >= 0;
    const double share = 1 / (double)fs_max(counted, 1);
    double loss = 0;
    for (int64_t r = 0; r < R; r++, logits += V, slopes += V) {
        if (labels[r] < 0) {
            for (int64_t v = 0; v < V; v++) slopes[v] = 0;
            continue;
        }
        double top = logits[0], total = 0;
        for (int64_t v = 1; v < V; v++) top = logits[v] > top ? logits[v] : top;
        for (int64_t v = 0; v < V; v++) total += slopes[v] = exp(logits[v] - top);
        for (int64_t v = 0; v < V; v++) slopes[v] = share * (slopes[v] / total - (v == labels[r]));
        loss += log(total) - (logits[labels[r]] - top);
    }
    return share * loss;
}

void fs_doubles_descend(double *param, const double *grad, double kept, double lr, int64_t count) {
    for (int64_t i = 0; i < count; i++) param[i] = kept * param[i] - lr * grad[i];
}
