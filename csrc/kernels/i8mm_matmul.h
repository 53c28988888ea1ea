/* The quantised matmul on Arm's i8mm, which multiplies two rows by two columns over eight depths in one instruction.
 *
 * A vector of sums is a 2 x 2 block of the result. The results are those of quantized_matmul.h, bit for bit.
 */
enum { ROW_PAIRS = 3, COLUMN_PAIRS = FS_STRIP / 2 };

/* In assembly, so that this file needs no compiler flag of its own. */
FS_INLINE uvec u_multiply_blocks(uvec two_rows, uvec two_columns, uvec sums) {
    __asm__(".arch armv8.6-a\n\tsmmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(two_rows), "w"(two_columns));
    return sums;
}

/* Reorders each two lines of a widened strip, so that a vector holds eight depths of two columns. */
static void pair_columns(uint32_t *panel, int64_t lines) {
    for (int64_t line = 0; line < lines; line += 2, panel += 2 * FS_STRIP) {
        uvec words[2][STRIP_VECTORS];
        memcpy(words, panel, sizeof words);
        FS_UNROLLED (j, STRIP_VECTORS) {
            u_store(panel + 2 * j * LANES, vzip1q_u32(words[0][j], words[1][j]));
            u_store(panel + (2 * j + 1) * LANES, vzip2q_u32(words[0][j], words[1][j]));
        }
    }
}

FS_INLINE vec two_floats_twice(const float *x) { return vcombine_f32(vld1_f32(x), vld1_f32(x)); }

static void multiply_row_pairs(const fs_quantized_block *block, int64_t first_row, int64_t strip,
                               const uint32_t *panel) {
    const fs_quantized *b = block->b;
    const int sharing = b->bits == 8; /* log2 of the input groups in a group of weights */
    int64_t rows[2 * ROW_PAIRS];      /* a short tile repeats the block's last row */
    const uint32_t *a[2 * ROW_PAIRS];
    FS_UNROLLED (i, 2 * ROW_PAIRS) {
        rows[i] = fs_min(first_row + i, block->rows - 1);
        a[i] = block->a + rows[i] * block->a_row;
    }

    vec totals[ROW_PAIRS][COLUMN_PAIRS];
    memset(totals, 0, sizeof totals);
    for (int64_t g = 0; g < b->groups << sharing; g++) {
        const int64_t group = g * FS_GROUP_WORDS;
        uvec sums[ROW_PAIRS][COLUMN_PAIRS];
        FS_UNROLLED (i, ROW_PAIRS)
            FS_UNROLLED (j, COLUMN_PAIRS) sums[i][j] = u_set(0);
        FS_NOT_UNROLLED (step, FS_INPUT_GROUP / 8) {
            const int64_t at = group + FS_GROUP_HEAD + 2 * step;
            uvec inputs[ROW_PAIRS];
            FS_UNROLLED (i, ROW_PAIRS) inputs[i] = vcombine_u32(vld1_u32(a[2 * i] + at), vld1_u32(a[2 * i + 1] + at));
            FS_UNROLLED (j, COLUMN_PAIRS) {
                const uvec weights = u_load(panel + j * LANES);
                FS_UNROLLED (i, ROW_PAIRS) sums[i][j] = u_multiply_blocks(inputs[i], weights, sums[i][j]);
            }
            panel += 2 * FS_STRIP;
        }
        const float *scales = b->scales + (strip * b->groups + (g >> sharing)) * FS_STRIP;
        FS_UNROLLED (i, ROW_PAIRS) {
            const vec factors = vextq_f32(factor_of(a[2 * i] + group), factor_of(a[2 * i + 1] + group), 2);
            FS_UNROLLED (j, COLUMN_PAIRS) {
                const vec scale = v_mul(two_floats_twice(scales + 2 * j), factors);
                totals[i][j] = v_fma(v_from_integers(sums[i][j]), scale, totals[i][j]);
            }
        }
    }
    FS_UNROLLED (j, COLUMN_PAIRS) {
        const int64_t col = strip * FS_STRIP + 2 * j;
        const vec bias = block->bias ? two_floats_twice(block->bias + col) : v_set(0);
        FS_UNROLLED (i, ROW_PAIRS) {
            const vec results = v_add(totals[i][j], bias);
            vst1_f32(fs_at(block->c, rows[2 * i], col), vget_low_f32(results));
            vst1_f32(fs_at(block->c, rows[2 * i + 1], col), vget_high_f32(results));
        }
    }
}

static void multiply_quantized_by_i8mm(const fs_quantized_block *block, uint32_t *scratch) {
    if (block->rows <= MOST_STREAMED_ROWS) { /* too few to repay reordering the weights */
        multiply_quantized(block, scratch);
        return;
    }
    const int64_t lines = fs_input_groups(block->b) * FS_INPUT_GROUP / DEPTHS_IN_WORD;
    for (int64_t strip = block->first_strip; strip < block->end_strip; strip++) {
        widen_strip(scratch, block->b, strip);
        pair_columns(scratch, lines);
        for (int64_t row = 0; row < block->rows; row += 2 * ROW_PAIRS) multiply_row_pairs(block, row, strip, scratch);
    }
}

void fs_use_neon_i8mm(fs_kernels *kernels) { kernels->multiply_quantized = multiply_quantized_by_i8mm; }
