// This header precedes every kernel file. NVRTC has no standard headers, so nothing is included.
//
// launcher.py reads each KERNEL's parameters, so they must use the forms that it lists. A plain pointer points to a
// C-ordered array. A kernel loops either over elements, with FOR_EACH, or over rows, with one block per row.

typedef long long i64;
typedef unsigned long long u64;

#define KERNEL extern "C" __global__ void
#define NOT_A_NUMBER __int_as_float(0x7fc00000)
#define MINUS_INFINITY (-__int_as_float(0x7f800000))
#define LOWEST_FLOAT (-3.402823466e38f)

#define FOR_EACH(i, count) \
    for (i64 i = (i64)blockIdx.x * blockDim.x + threadIdx.x; i < (count); i += (i64)gridDim.x * blockDim.x)
#define FOR_ROWS(row, rows) for (i64 row = blockIdx.x; row < (rows); row += gridDim.x)
// A thread gets the same columns in every such loop, so it may read back what it wrote without a barrier.
#define FOR_COLUMNS(j, width) for (i64 j = threadIdx.x; j < (width); j += blockDim.x)

// An array with four axes and any strides.
#define HEADS(x) float *x, i64 x##_0, i64 x##_1, i64 x##_2, i64 x##_3
#define MASK(x) const bool *x, i64 x##_0, i64 x##_1, i64 x##_2, i64 x##_3
#define AT(x, n, h, t, j) x[(n) * x##_0 + (h) * x##_1 + (t) * x##_2 + (j) * x##_3]

enum { WARP = 32 };

// Every thread of the block calls this, and every one gets the result. The order of reduction is fixed.
template <bool greatest, typename T> __device__ T across_block(T value) {
    __shared__ T parts[WARP];
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        const T other = __shfl_xor_sync(0xffffffffu, value, distance);
        value = !greatest ? value + other : other > value ? other : value;
    }
    if (blockDim.x == WARP) return value;
    __syncthreads();  // the last call's parts have been read
    if (threadIdx.x % WARP == 0) parts[threadIdx.x / WARP] = value;
    __syncthreads();
    value = parts[0];
    for (unsigned w = 1; w < blockDim.x / WARP; w++)
        value = !greatest ? value + parts[w] : parts[w] > value ? parts[w] : value;
    return value;
}

template <typename T> __device__ T block_sum(T value) { return across_block<false>(value); }
template <typename T> __device__ T block_max(T value) { return across_block<true>(value); }  // never given NaN

// softmax(x) = exp(x - top) / total
__device__ inline void softmax_stats(const float *x, i64 width, float &top, float &total) {
    top = LOWEST_FLOAT, total = 0;
    FOR_COLUMNS(j, width) top = fmaxf(top, x[j]);
    top = block_max(top);
    FOR_COLUMNS(j, width) total += expf(x[j] - top);
    total = block_sum(total);
}

// Returns the distance bias for a key delta positions after its query. The bias is (heads, columns), or null.
__device__ inline float distance_term(const float *bias, i64 columns, i64 head, i64 delta) {
    return bias ? bias[head * columns + columns / 2 + delta] : 0;
}

__device__ inline float logistic(float x) {
    const float small = expf(-fabsf(x));
    return (x > 0 ? 1 : small) / (1 + small);
}

enum { IDENTITY, RELU, GELU, GELU_TANH, SWISH, TANH };  // as in elementwise.py

__device__ inline float with_slope(int function, float x, float &slope) {
    if (function == IDENTITY) {
        slope = 1;
        return x;
    }
    if (function == TANH) {
        const float y = tanhf(x);
        slope = 1 - y * y;
        return y;
    }
    // The other functions are x times a factor that is 0 or 1 at the clamps. Clamping avoids overflow and inf * 0.
    const float floored = x < -1000 ? -1000 : x, clamped = floored > 1000 ? 1000 : floored;
    float factor = clamped > 0, factor_slope = 0;
    if (function == GELU) {
        factor = 0.5f + 0.5f * erff(clamped * 0.70710678f);
        factor_slope = 0.39894228f * expf(-0.5f * clamped * clamped);
    } else if (function == GELU_TANH) {
        const float t = tanhf(0.79788456f * (clamped + 0.044715f * clamped * clamped * clamped));
        factor = 0.5f + 0.5f * t;
        factor_slope = 0.5f * (1 - t * t) * 0.79788456f * (1 + 3 * 0.044715f * clamped * clamped);
    } else if (function == SWISH) {
        factor = logistic(clamped);
        factor_slope = factor * logistic(-clamped);
    }
    slope = factor + clamped * factor_slope;
    return floored * factor;
}

// This is the same random number generator as in reference/dropout_mask.py.
#define DROPOUT u64 drop_key, unsigned drop_threshold, float drop_scale
#define DROPPED(x, row, col) (is_kept(drop_key, drop_threshold, row, col) ? (x) * drop_scale : 0.0f)

__device__ inline bool is_kept(u64 key, unsigned threshold, i64 row, i64 col) {
    if (threshold == 0) return true;
    u64 seed = (u64)row * 0x9E3779B97F4A7C15ull + key;
    seed = (seed ^ seed >> 30) * 0xBF58476D1CE4E5B9ull;
    seed = (seed ^ seed >> 27) * 0x94D049BB133111EBull;
    seed ^= seed >> 31;
    unsigned bits = (unsigned)col + (unsigned)seed;
    bits = (bits ^ bits >> 16) * 0x7FEB352Du ^ (unsigned)(seed >> 32);
    bits = (bits ^ bits >> 15) * 0x846CA68Bu;
    return bits >> 8 >= threshold;
}
