// Attention from single queries to the KV cache. A step has too few queries and heads to occupy a GPU, so each query's
// keys are split into parts, with a block for each part. A second kernel merges the parts' softmaxes, in order.

enum { KEYS_PER_PART = 32 };  // as in attention.py

// Counts the slots that hold a key. They come before those that are -1.
__device__ inline i64 count_keys(const i64 *slots, i64 steps) {
    i64 low = 0, high = steps;
    while (low < high) {
        const i64 middle = (low + high) / 2;
        if (slots[middle] >= 0) low = middle + 1;
        else high = middle;
    }
    return low;
}

// There is one row for each query, head and part. With weights = exp(scores - top), a row of stats gets the part's top
// score and the sum of its weights, and a row of sums gets the weighted sum of its values.
KERNEL attend_to_part(i64 rows, i64 width, i64 heads, i64 key_heads, i64 parts, i64 steps, i64 capacity, float scale,
                      const float *q, const float *cache, const i64 *slots, const float *distance_bias, i64 columns,
                      float *stats, float *sums) {
    __shared__ float weights[KEYS_PER_PART];
    FOR_ROWS(row, rows) {
        const i64 head = row / parts % heads, first = row % parts * KEYS_PER_PART;
        const float *query = q + row / parts * width;
        const float *keys = cache + head / (heads / key_heads) * capacity * width;
        const float *values = keys + key_heads * capacity * width;
        const i64 *own = slots + row / parts / heads * steps;
        const i64 length = count_keys(own, steps);
        const i64 count = length - first < KEYS_PER_PART ? length - first : KEYS_PER_PART;  // below 1 past the last key
        FOR_COLUMNS(s, count) {
            float dot = 0;
            for (i64 j = 0; j < width; j++) dot += query[j] * keys[own[first + s] * width + j];
            weights[s] = scale * dot + distance_term(distance_bias, columns, head, first + s - (length - 1));
        }
        float top, total;
        softmax_stats(weights, count, top, total);
        FOR_COLUMNS(s, count) weights[s] = expf(weights[s] - top);
        if (threadIdx.x == 0) stats[2 * row] = top, stats[2 * row + 1] = total;
        __syncthreads();
        FOR_COLUMNS(j, width) {
            float sum = 0;
            for (i64 s = 0; s < count; s++) sum += weights[s] * values[own[first + s] * width + j];
            sums[row * width + j] = sum;
        }
        __syncthreads();  // the next row overwrites the weights
    }
}

// There is one row for each query and head. A query without keys gives zeros.
KERNEL merge_parts(i64 rows, i64 width, i64 parts, const float *stats, const float *sums, float *out) {
    FOR_ROWS(row, rows) {
        float top = LOWEST_FLOAT;
        FOR_COLUMNS(part, parts) top = fmaxf(top, stats[2 * (row * parts + part)]);
        top = block_max(top);
        FOR_COLUMNS(j, width) {
            float sum = 0, total = 0;
            for (i64 part = row * parts; part < (row + 1) * parts; part++) {
                const float share = expf(stats[2 * part] - top);
                total += share * stats[2 * part + 1];
                sum += share * sums[part * width + j];
            }
            out[row * width + j] = total == 0 ? 0 : sum / total;
        }
    }
}
