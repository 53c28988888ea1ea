// The kernels around attention's batched matmuls. They work on zero-padded matrices (N x heads x sequences, longest,
// width), one for each head of each sequence. Null offsets mean one sequence of the longest length.
//
// A matmul would spread a masked inf or NaN even through a zero weight. So such values are packed as zeros, their rows
// are flagged `nonfinite`, and the softmax gives NaN only for visible pairs with a flagged row.

#define SHAPE i64 heads, i64 sequences

struct Sequence {
    i64 n, head, first, length;  // of the matrix's sequence
    __device__ Sequence(i64 matrix, SHAPE, const i64 *offsets, i64 longest)
        : n(matrix / sequences / heads), head(matrix / sequences % heads),
          first(offsets ? offsets[matrix % sequences] : 0),
          length(offsets ? offsets[matrix % sequences + 1] - first : longest) {}
};

KERNEL pack_heads(i64 rows, i64 width, SHAPE, const i64 *offsets, i64 longest, HEADS(x), float *packed,
                  float *nonfinite) {
    FOR_ROWS(row, rows) {
        const Sequence at(row / longest, heads, sequences, offsets, longest);
        float bad = 0;
        FOR_COLUMNS(j, width) {
            const float value = row % longest < at.length ? AT(x, at.n, at.head, at.first + row % longest, j) : 0;
            const bool finite = fabsf(value) <= -LOWEST_FLOAT;
            packed[row * width + j] = finite ? value : 0;
            bad += !finite;
        }
        bad = block_sum(bad);
        if (threadIdx.x == 0) nonfinite[row] = bad;
    }
}

KERNEL unpack_heads(i64 count, i64 width, SHAPE, const i64 *offsets, i64 longest, const float *packed, HEADS(x)) {
    FOR_EACH(i, count) {
        const i64 t = i / width % longest;
        const Sequence at(i / width / longest, heads, sequences, offsets, longest);
        if (t < at.length) AT(x, at.n, at.head, at.first + t, i % width) = packed[i];
    }
}

// The kernels below take a block of scores (matrices, height, width), for the queries from `top_query` on.
#define BLOCK                                                                                                        \
    i64 rows, i64 width, SHAPE, i64 height, i64 top_query, i64 longest, i64 all_queries, const i64 *query_offsets, \
        const i64 *key_offsets, int causal, i64 window, MASK(mask), DROPOUT, float scale
#define QUERY                                                                                    \
    const i64 matrix = row / height, step = top_query + row % height;                            \
    const Sequence queries(matrix, heads, sequences, query_offsets, longest);                    \
    const Sequence keys(matrix, heads, sequences, key_offsets, width);                           \
    const i64 query = queries.first + step, drop_row = matrix / sequences * all_queries + query; \
    const i64 aligned = step + keys.length - queries.length; /* the key at a distance of 0 */    \
    const i64 seen = step >= queries.length ? 0 : causal ? aligned + 1 : keys.length
#define PAIR(x, j) AT(x, queries.n, queries.head, query, keys.first + (j))
#define VISIBLE(j) ((j) < seen && (j) - aligned < window && aligned - (j) < window && (!mask || PAIR(mask, j)))

// Overwrites the scores with the weights. `dropped` and `exported` (the caller's copy of the weights) may be null.
KERNEL attention_softmax(BLOCK, HEADS(bias), const float *distance_bias, i64 columns, const float *nonfinite_q,
                         const float *nonfinite_k, const float *nonfinite_v, float *scores, float *dropped,
                         HEADS(exported)) {
    FOR_ROWS(row, rows) {
        QUERY;
        float *x = scores + row * width, top, total;
        FOR_COLUMNS(j, width) {
            const i64 key = matrix * width + j;
            if (!VISIBLE(j)) x[j] = MINUS_INFINITY;
            else if (nonfinite_q[matrix * longest + step] + nonfinite_k[key] + nonfinite_v[key] > 0)
                x[j] = NOT_A_NUMBER;
            else
                x[j] = scale * x[j] + (bias ? PAIR(bias, j) : 0) +
                       distance_term(distance_bias, columns, queries.head, j - aligned);
        }
        softmax_stats(x, width, top, total);
        FOR_COLUMNS(j, width) {
            x[j] = VISIBLE(j) && total != 0 ? expf(x[j] - top) / total : 0;
            if (dropped) dropped[row * width + j] = DROPPED(x[j], drop_row, keys.first + j);
            if (exported && j < seen) PAIR(exported, j) = x[j];
        }
    }
}

// On entry d is the gradient of the weights after dropout, and on exit it is the gradient of q k^T. dscores has the
// shape of d and receives the gradient of the scores, unless it is null.
KERNEL attention_softmax_backward(BLOCK, const float *nonfinite_dout, const float *weights, float *d, float *dscores,
                                  HEADS(dbias)) {
    FOR_ROWS(row, rows) {
        QUERY;
        const i64 start = row * width;
        float sum = nonfinite_dout[matrix * longest + step] > 0 ? NOT_A_NUMBER : 0;
        FOR_COLUMNS(j, width) {
            d[start + j] = VISIBLE(j) ? DROPPED(d[start + j], drop_row, keys.first + j) : 0;
            sum += weights[start + j] * d[start + j];
        }
        sum = block_sum(sum);
        FOR_COLUMNS(j, width) {
            const float dscore = VISIBLE(j) ? weights[start + j] * (d[start + j] - sum) : 0;
            if (dbias && j < seen) PAIR(dbias, j) = dscore;
            if (dscores) dscores[start + j] = dscore;
            d[start + j] = scale * dscore;
        }
    }
}

// Adds a block's dscores to the gradient of the distance bias. A thread sums one head's diagonal, in a fixed order.
KERNEL add_by_distance(i64 count, i64 columns, BLOCK, const float *dscores, float *sums) {
    FOR_EACH(i, count) {
        const i64 head = i / columns, delta = i % columns - columns / 2;
        float sum = 0;
        for (i64 own = 0; own * heads * height < rows; own++) {  // runs over (N, sequences)
            const i64 matrix = (own / sequences * heads + head) * sequences + own % sequences;
            const Sequence queries(matrix, heads, sequences, query_offsets, longest);
            const Sequence keys(matrix, heads, sequences, key_offsets, width);
            for (i64 t = 0; t < height && top_query + t < queries.length; t++) {
                const i64 j = top_query + t + keys.length - queries.length + delta;
                if (j >= 0 && j < keys.length) sum += dscores[(matrix * height + t) * width + j];
            }
        }
        sums[i] += sum;
    }
}
