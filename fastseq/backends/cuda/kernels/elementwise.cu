// The elementwise functions on their own, and as gates. common.cuh has their formulas.

KERNEL activate(i64 count, int function, const float *x, float *y) {
    float slope;
    FOR_EACH(i, count) y[i] = with_slope(function, x[i], slope);
}

KERNEL activate_backward(i64 count, int function, const float *x, const float *dy, float *dx) {
    FOR_EACH(i, count) {
        float slope;
        with_slope(function, x[i], slope);
        dx[i] = dy[i] * slope;
    }
}

// x is (rows, 2 width), and y is (rows, width).
KERNEL gate(i64 count, i64 width, int function, const float *x, float *y) {
    FOR_EACH(i, count) {
        const i64 left = i + i / width * width, right = left + width;
        float slope;
        y[i] = with_slope(function, x[left], slope) * x[right];
    }
}

KERNEL gate_backward(i64 count, i64 width, int function, const float *x, const float *dy, float *dx) {
    FOR_EACH(i, count) {
        const i64 left = i + i / width * width, right = left + width;
        float slope;
        dx[right] = dy[i] * with_slope(function, x[left], slope);
        dx[left] = dy[i] * slope * x[right];
    }
}
