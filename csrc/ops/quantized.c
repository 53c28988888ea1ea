/* Multiplication by quantised matrices. A task takes a run of strips, and as many rows as fit in its cache. */
#include "ops/shared.h"

enum {
    CACHE_PERCENT = 40,
    TASKS_PER_THREAD = 12,
    PANEL = 2, /* the most strips that a kernel widens at once */
    MOST_PANELS = 16,
};

typedef struct {
    const fs_kernels *kernels;
    const fs_quantized_matmul_args *matmul;
    int64_t a_row, panels, row_parts, strip_parts;
    uint32_t *rounded; /* (rows, a_row) */
} job;

static size_t widened_bytes(const fs_quantized *b) {
    return (size_t)(b->groups * fs_group_depth(b->bits) * PANEL * FS_STRIP);
}

static void round_rows(const void *context, int64_t first, int64_t end) {
    const job *j = context;
    const fs_quantized_matmul_args *p = j->matmul;
    for (int64_t i = first; i < end; i++) j->kernels->round_row(j->rounded + i * j->a_row, fs_at(p->a, i, 0), &p->b);
}

static void multiply_part(const void *context, int64_t task, void *scratch) {
    const job *j = context;
    const fs_quantized_matmul_args *p = j->matmul;
    const int64_t row_part = task / j->strip_parts, strip_part = task % j->strip_parts;
    const int64_t first_row = fs_part_start(p->rows, j->row_parts, row_part);
    const int64_t end_strip = PANEL * fs_part_start(j->panels, j->strip_parts, strip_part + 1);
    const fs_quantized_block block = {.b = &p->b,
                                      .rows = fs_part_start(p->rows, j->row_parts, row_part + 1) - first_row,
                                      .first_strip = PANEL * fs_part_start(j->panels, j->strip_parts, strip_part),
                                      .end_strip = fs_min(end_strip, p->b.strips),
                                      .a = j->rounded + first_row * j->a_row,
                                      .a_row = j->a_row,
                                      .bias = p->bias,
                                      .c = fs_rows_from(p->c, first_row, 0)};
    j->kernels->multiply_quantized(&block, scratch);
    if (!p->epilogue.activation) return;
    const int64_t col = block.first_strip * FS_STRIP;
    const fs_epilogue epilogue = fs_epilogue_from(p->epilogue, first_row, col);
    j->kernels->finish(&epilogue, fs_rows_from(block.c, 0, col), block.rows, block.end_strip * FS_STRIP - col);
}

fs_status fs_matmul_quantized(const fs_quantized_matmul_args *p) {
    if (p->rows == 0 || p->b.strips == 0) return FS_OK;
    job j = {.kernels = fs_current_kernels(), .matmul = p};
    j.a_row = fs_input_groups(&p->b) * FS_GROUP_WORDS;
    const int64_t row_bytes = j.a_row * (int64_t)sizeof *j.rounded, lanes = j.kernels->lanes;
    if (!(j.rounded = fs_alloc((size_t)(p->rows * row_bytes)))) return FS_NO_MEMORY;
    fs_parallel_ranges(round_rows, &j, p->rows, 100 + 3.0 * (double)(p->b.depth / lanes));

    const double vectors = (double)(p->b.strips * FS_STRIP / lanes) * (double)p->b.depth;
    const int threads = fs_threads_for(vectors * (0.25 * (double)p->rows + 1.5));
    const int64_t most_rows = fs_max(fs_cache_bytes() * CACHE_PERCENT / 100 / fs_max(row_bytes, 1), 8 * FS_TILE_ROWS);
    j.row_parts = fs_ceil_div(p->rows, most_rows);
    j.panels = fs_ceil_div(p->b.strips, PANEL);
    j.strip_parts = fs_max(fs_ceil_div(TASKS_PER_THREAD * threads, j.row_parts), j.panels / MOST_PANELS);
    j.strip_parts = fs_min(j.strip_parts, j.panels);
    const fs_status status = fs_parallel(multiply_part, &j, j.row_parts * j.strip_parts, threads, widened_bytes(&p->b));
    fs_free(j.rounded);
    return status;
}

typedef struct {
    const fs_kernels *kernels;
    const fs_quantized *matrix;
    fs_rows out;
} float_job;

static void dequantize_part(const void *context, int64_t strip, void *scratch) {
    const float_job *j = context;
    j->kernels->dequantize_strip(fs_rows_from(j->out, 0, strip * FS_STRIP), j->matrix, strip, scratch);
}

fs_status fs_dequantize(const fs_quantized *matrix, fs_rows out) {
    const float_job j = {fs_current_kernels(), matrix, out};
    const int threads = fs_threads_for(8.0 * (double)matrix->strips * (double)matrix->depth);
    return fs_parallel(dequantize_part, &j, matrix->strips, threads, widened_bytes(matrix));
}

enum { GROUP = FS_GROUP_OF_8_BITS, SPAN = GROUP + FS_STRIP }; /* a group of columns may begin inside a strip */

typedef struct {
    const fs_kernels *kernels;
    const fs_transpose_args *args;
    int64_t groups, strips; /* of the transpose */
} transpose_job;

/* Converts one group of the columns to floats, which stay in cache, and rounds each row of those. */
static void transpose_group(const void *context, int64_t group, void *scratch) {
    const transpose_job *j = context;
    const fs_transpose_args *p = j->args;
    const int64_t rows = j->strips * FS_STRIP, cols = fs_min(p->cols - group * GROUP, GROUP);
    const fs_rows floats = {scratch, SPAN};
    uint32_t *widened = (uint32_t *)fs_at(floats, rows, 0);
    memset(fs_at(floats, p->matrix.depth, 0), 0, (size_t)((rows - p->matrix.depth) * SPAN) * sizeof(float));
    for (int64_t col = 0; col < p->first + cols; col += FS_STRIP)
        j->kernels->dequantize_strip(fs_rows_from(floats, 0, col), &p->matrix, (group * GROUP + col) / FS_STRIP,
                                     widened);
    for (int64_t row = 0; cols < GROUP && row < rows; row++) /* the rest of the last strip is undefined */
        memset(fs_at(floats, row, p->first + cols), 0, (size_t)(GROUP - cols) * sizeof(float));
    for (int64_t strip = 0; strip < j->strips; strip++) {
        const int64_t at = (strip * j->groups + group) * FS_STRIP;
        j->kernels->round_to_codes(p->codes + at * (GROUP / 4), p->scales + at,
                                   fs_rows_from(floats, strip * FS_STRIP, p->first));
    }
}

fs_status fs_transpose_quantized(const fs_transpose_args *p) {
    const transpose_job j = {fs_current_kernels(), p, fs_ceil_div(p->cols, GROUP),
                             fs_ceil_div(p->matrix.depth, FS_STRIP)};
    const int threads = fs_threads_for((double)p->cols * (double)p->matrix.depth);
    const size_t float_bytes = (size_t)(j.strips * FS_STRIP * SPAN) * sizeof(float);
    return fs_parallel(transpose_group, &j, j.groups, threads, float_bytes + widened_bytes(&p->matrix));
}
