// The bias and activation that follow a matmul, and the bias's gradient.

// y = activation(y + bias), in place. bias and slopes may be null.
KERNEL bias_activate(i64 count, i64 width, float *y, const float *bias, int activation, float *slopes) {
    FOR_EACH(i, count) {
        float slope;
        y[i] = with_slope(activation, y[i] + (bias ? bias[i % width] : 0), slope);
        if (slopes) slopes[i] = slope;
    }
}

// Sums the columns of each `band` rows of x (height, width), times `factors` if given. A block takes a warp-wide strip
// of one band, and its warps divide the rows among them. `threads` only sets the size of the block.
KERNEL column_sums(i64 rows, i64 threads, i64 height, i64 width, i64 band, const float *x, const float *factors,
                   float *sums) {
    __shared__ float parts[WARP * WARP];
    const i64 strips = (width + WARP - 1) / WARP;
    FOR_ROWS(block, rows) {
        const i64 j = block % strips * WARP + threadIdx.x % WARP, first = block / strips * band;
        float sum = 0;
        for (i64 i = first + threadIdx.x / WARP; i < height && i < first + band && j < width; i += blockDim.x / WARP)
            sum += x[i * width + j] * (factors ? factors[i * width + j] : 1.0f);
        parts[threadIdx.x] = sum;
        __syncthreads();
        if (threadIdx.x < WARP && j < width) {
            for (unsigned other = threadIdx.x + WARP; other < blockDim.x; other += WARP) sum += parts[other];
            sums[block / strips * width + j] = sum;
        }
        __syncthreads();
    }
}
