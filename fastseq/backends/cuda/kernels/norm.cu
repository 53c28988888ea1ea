// Dropout, the residual sum and the norm. A null array is skipped.

// out = x + dropout(branch)
KERNEL add_dropped(i64 count, i64 width, const float *x, const float *branch, DROPOUT, float *out) {
    FOR_EACH(i, count) out[i] = (x ? x[i] : 0) + DROPPED(branch[i], i / width, i % width);
}

// With nothing to save, `normal` is `out` itself.
KERNEL add_norm_forward(i64 rows, i64 width, const float *x, const float *branch, DROPOUT, const float *gamma,
                        const float *beta, float epsilon, int centred, float *normal, float *scales, float *out) {
    FOR_ROWS(row, rows) {
        const i64 start = row * width;
        // Subtracting the first value keeps a large offset from costing precision.
        const float first = centred ? x[start] + (branch ? DROPPED(branch[start], row, 0) : 0) : 0;
        float sum = 0, squares = 0;
        FOR_COLUMNS(j, width) {
            const float value = x[start + j] + (branch ? DROPPED(branch[start + j], row, j) : 0);
            sum += normal[start + j] = value - first;
        }
        const float mean = centred ? block_sum(sum) / width : 0;
        FOR_COLUMNS(j, width) squares += (normal[start + j] - mean) * (normal[start + j] - mean);
        const float scale = 1 / sqrtf(block_sum(squares) / width + epsilon);
        FOR_COLUMNS(j, width) {
            normal[start + j] = (normal[start + j] - mean) * scale;
            out[start + j] = normal[start + j] * gamma[j] + (beta ? beta[j] : 0);
        }
        if (scales && threadIdx.x == 0) scales[row] = scale;
    }
}

KERNEL add_norm_backward(i64 rows, i64 width, const float *dout, const float *dtotal, DROPOUT, const float *gamma,
                         int centred, const float *normal, const float *scales, float *dx, float *dbranch) {
    FOR_ROWS(row, rows) {
        const i64 start = row * width;
        float sum = 0, along = 0;
        FOR_COLUMNS(j, width) {
            sum += dout[start + j] * gamma[j];
            along += dout[start + j] * gamma[j] * normal[start + j];
        }
        sum = block_sum(sum) / width, along = block_sum(along) / width;
        const float mean = centred ? sum : 0;
        FOR_COLUMNS(j, width) {
            const i64 i = start + j;
            dx[i] = scales[row] * (dout[i] * gamma[j] - mean - normal[i] * along) + (dtotal ? dtotal[i] : 0);
            if (dbranch) dbranch[i] = DROPPED(dx[i], row, j);
        }
    }
}
