/* The kernels that the ops may call, each as KERNEL(result, name, (parameters)).
 *
 * There is no include guard: dispatch.h makes a field of each entry, and all.h fills it with the function of that name.
 */
/* clang-format off */

/* Packs two bfloat16 into each word of out: an element of first, and one of second. */
KERNEL(void, pair_runs, (float *out, const float *first, const float *second, int64_t count))
KERNEL(void, split_pairs, (float *first, float *second, const float *pairs, int64_t count))

/* Copies a matrix, one of whose strides is 1, into strips of `width` columns that lie `strip`
 * apart. The last vector of each row is padded with zeros. */
KERNEL(void, pack, (fs_rows to, int64_t width, int64_t strip, fs_matrix from, int64_t rows, int64_t cols))
KERNEL(void, multiply, (const fs_block *block))
/* The same matmul where each row of a and each column of b is contiguous; b.row steps from
 * one column to the next, and nothing is padded. */
KERNEL(void, multiply_by_dots, (const fs_block *block))

/* The same where b is neither packed nor padded. Neither of these two applies the epilogue. */
KERNEL(void, multiply_by_rows, (const fs_block *block))

/* The same where b is in bfloat16 and not transposed, and c has whole strips. It does not apply the epilogue either. */
KERNEL(void, multiply_strips, (const fs_block *block, const fs_bfloat16 *b))
/* `pack` for a matrix in bfloat16, into strips of strip_width columns. */
KERNEL(void, pack_bfloat16, (float *strips, int64_t strip, const fs_bfloat16 *b, int64_t rows, int64_t cols))

/* Quantises a row of a for multiplication by b. */
KERNEL(void, round_row, (uint32_t *to, const float *x, const fs_quantized *b))
/* These need scratch for two strips, at one byte a weight. */
KERNEL(void, multiply_quantized, (const fs_quantized_block *block, uint32_t *scratch))
KERNEL(void, dequantize_strip, (fs_rows to, const fs_quantized *b, int64_t strip, uint32_t *scratch))
/* Writes one group of a strip in 8 bits. Each row of `from` (FS_STRIP, FS_GROUP_OF_8_BITS) becomes a column. */
KERNEL(void, round_to_codes, (uint32_t *codes, float *scales, fs_rows from))

/* These combine one vector with `count` rows of a matrix: the rows in ids or, if ids is NULL, the first ones. */
KERNEL(void, dot_rows, (float *out, const float *x, fs_rows matrix, const int64_t *ids, int64_t count, int64_t width))
KERNEL(void, add_rows,
       (float *out, const float *weights, fs_rows matrix, const int64_t *ids, int64_t count, int64_t width))

KERNEL(void, keep_greater, (float *greatest, const float *x, int64_t count))

KERNEL(void, finish, (const fs_epilogue *epilogue, fs_rows c, int64_t rows, int64_t cols))
KERNEL(void, sigmoid_row, (float *out, const float *x, int64_t count))

/* One row of the loss; `next` is the row to prefetch. */
KERNEL(float, row_max, (const float *x, int64_t count))
KERNEL(float, sum_exps, (const float *x, int64_t count, float max, float *exps, uintptr_t next))
KERNEL(void, softmax_gradient, (float *out, const float *x, int64_t count, float max, float factor, float offset))
KERNEL(double, sum_below, (const float *x, int64_t count, float max))
KERNEL(void, exponentiate_rows, (fs_rows x, int64_t rows, int64_t cols, float *maxima, float *sums, float *spreads))
KERNEL(void, fold_columns,
       (fs_rows x, int64_t rows, int64_t cols, const float *bias, fs_rows run_maxima, float *maxima, float *sums))

KERNEL(void, dropout_row, (const fs_dropout *dropout, int64_t row, const float *x, int64_t count, float *out))

KERNEL(void, add_norm_row,
       (const fs_add_norm *norm, int64_t row, const float *x, const float *branch, float *total, float *out))
KERNEL(void, add_norm_row_backward,
       (const fs_add_norm *norm, int64_t row, const float *dout, const float *dtotal, float *dx, float *dgamma,
        float *dbeta))

KERNEL(void, rotate_row, (const fs_rotation *rotation, const float *cos_sin, const float *x, float *out))

KERNEL(void, attend, (const fs_query_block *block, fs_heads out, float *scratch))
/* Adds to dk and dv, which start at the sequence's first key, and to by_distance unless it is NULL. by_distance has an
 * element for each delta of the sequence, from 1 - keys up. */
KERNEL(void, attend_backward,
       (const fs_query_block *block, const fs_attention_grads *grads, fs_rows dk, fs_rows dv, float *by_distance,
        float *scratch))
KERNEL(void, attention_weights, (const fs_query_block *block, fs_heads weights, float *scratch))

/* The first writes the span's weights as scale * q . key. The second writes out (heads, width) = weights @ values. */
KERNEL(void, score_span, (const fs_cache_span *span))
KERNEL(void, mix_span, (const fs_cache_span *span, fs_rows out))

KERNEL(void, add_scaled, (float *y, const float *x, float factor, int64_t count))
KERNEL(void, scale_and_shift, (float *out, const float *x, float factor, float offset, int64_t count))
KERNEL(float, sum_squares, (const float *x, int64_t count))
KERNEL(void, adam_step,
       (const fs_adam *adam, float *param, const float *grad, float *mean, float *square, int64_t count))
KERNEL(void, momentum_step, (const fs_momentum *rule, float *param, const float *grad, float *velocity, int64_t count))
KERNEL(void, rms_step, (const fs_rms *rule, float *param, const float *grad, float *square, int64_t count))
