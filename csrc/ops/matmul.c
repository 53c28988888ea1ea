/* Matrix multiplication.
 *
 * A task owns a rectangle of c. It packs one block of b at a time into its own cache and sweeps its rows of a across
 * it, so tasks share nothing and never wait. Only the rectangles depend on the thread count. How the depth is split
 * depends only on the shape, which fixes the order of every sum.
 */
#include "ops/shared.h"

enum {
    DEPTH = 768,                     /* the greatest depth of a packed block of b */
    DEPTH_TRANSPOSED = 256,          /* a transposed a is packed again for each block, so those are wider instead */
    CACHE_PERCENT = 55,              /* of the level 2 cache for that block; a and c stream through the rest */
    PACKED_ROWS = 20 * FS_TILE_ROWS, /* rows of a transposed a that are packed at a time */

    WIDE = 1024,               /* from this many columns on, a transposed a is packed once for all the tasks, */
    SHARED_A_FLOATS = 4 << 20, /* if it is no larger than this */

    FEW_ROWS = 2,             /* up to this many rows, a large or transposed b is streamed, */
    SEVERAL_ROWS = 16,        /* and up to this many, a large one is still not packed */
    STRIP_ROWS = 96,          /* up to this many, a b that came packed is read a strip at a time */
    WIDENING_ROWS = 32,       /* up to this many, a b in bfloat16 is widened in registers, */
    PAIRED_STRIP_ROWS = 64,   /* or in mixed precision is read in place */
    LARGE_B = 64 << 10,       /* floats */
    STREAMED_PART = 96 << 10, /* floats of such a b in one task */
    SHORTEST_STREAMED_ROW = 256,
    DEPTH_IN_PLACE = 16, /* rows of an unpacked b that are streamed side by side */
    UNPACKED_RUN = 4096, /* floats of an unpacked b that are read in a row */

    SLICED_OUTPUT = 512 << 10, /* a c with fewer elements is worth a copy for each slice of the depth */
    MOST_SLICES = 16,
    SLICE_DEPTH = 1024,
    AMPLE_SIDE = 192,     /* a task this tall and wide spends little of its time packing */
    TASKS_PER_THREAD = 6, /* enough to even out a core that is slowed by other work */
};

typedef enum { PACKED, PREPACKED, IN_PLACE, DOTS, ROWS, STRIPS } b_access;

typedef struct {
    fs_matmul_args matmul;
    const fs_kernels *kernels;
    b_access access;
    int64_t depth_step, block_cols; /* the largest block of b */
    int64_t row_parts, col_parts, slices;
    int64_t packed_b_floats;
    fs_rows partial_sums; /* (slices - 1, rows + 1, cols): c, then b_sums */
} plan;

static bool in_pairs(const plan *p) { return p->kernels->pair_strips != NULL; }
static int64_t words(const plan *p, int64_t depth) { return in_pairs(p) ? fs_paired_depth(depth) : depth; }
static bool packs_a(const plan *p) { return p->access == PACKED && p->matmul.a.col != 1; }
static int64_t strips(const plan *p) { return fs_ceil_div(p->matmul.cols, p->kernels->strip_width); }

/* ---- Splitting a matmul into smaller ones ---- */

static void skip_in_b(fs_matmul_args *m, int64_t rows, int64_t cols) {
    if (m->bfloat16_b.words) m->bfloat16_b.first_row += rows, m->bfloat16_b.first_col += cols;
    else m->b = fs_matrix_from(m->b, rows, cols);
}

static fs_matmul_args some_rows(fs_matmul_args m, int64_t first, int64_t end) {
    m.rows = end - first;
    m.a = fs_matrix_from(m.a, first, 0);
    m.c = fs_rows_from(m.c, first, 0);
    m.epilogue = fs_epilogue_from(m.epilogue, first, 0);
    if (first > 0) m.b_sums = NULL;
    return m;
}

static fs_matmul_args some_cols(fs_matmul_args m, int64_t first, int64_t end) {
    m.cols = fs_min(end, m.cols) - first;
    skip_in_b(&m, 0, first);
    m.c = fs_rows_from(m.c, 0, first);
    m.epilogue = fs_epilogue_from(m.epilogue, 0, first);
    if (m.bias) m.bias += first;
    if (m.b_sums) m.b_sums += first;
    return m;
}

static fs_matmul_args some_depth(fs_matmul_args m, int64_t first, int64_t end) {
    if (end < m.depth) m.epilogue = (fs_epilogue){0};
    m.depth = fs_min(end, m.depth) - first;
    m.a = fs_matrix_from(m.a, 0, first);
    skip_in_b(&m, first, 0);
    if (first > 0) m.accumulate = true, m.bias = NULL;
    return m;
}

static fs_rows slice_sums(const plan *p, int64_t slice) {
    return fs_rows_from(p->partial_sums, (slice - 1) * (p->matmul.rows + 1), 0);
}

static fs_matmul_args task_matmul(const plan *p, int64_t index) {
    const int64_t row_part = index % p->row_parts, col_part = index / p->row_parts % p->col_parts;
    const int64_t slice = index / p->row_parts / p->col_parts, width = p->kernels->strip_width;
    const int64_t steps = fs_ceil_div(p->matmul.depth, p->depth_step);
    fs_matmul_args m = some_depth(p->matmul, p->depth_step * fs_part_start(steps, p->slices, slice),
                                  p->depth_step * fs_part_start(steps, p->slices, slice + 1));
    if (slice > 0) {
        m.accumulate = false;
        m.c = slice_sums(p, slice);
        if (m.b_sums) m.b_sums = fs_at(m.c, m.rows, 0);
    }
    m = some_rows(m, fs_part_start(m.rows, p->row_parts, row_part), fs_part_start(m.rows, p->row_parts, row_part + 1));
    const int64_t first_col = width * fs_part_start(strips(p), p->col_parts, col_part);
    if (p->access == PREPACKED) m.packed_b += first_col * m.depth; /* its depth is never sliced */
    return some_cols(m, first_col, width * fs_part_start(strips(p), p->col_parts, col_part + 1));
}

/* ---- One task ---- */

static fs_block block_of(const fs_matmul_args *m, fs_rows b, int64_t b_strip) {
    return (fs_block){.rows = m->rows,
                      .cols = m->cols,
                      .depth = m->depth,
                      .a = m->a,
                      .b = b,
                      .b_strip = b_strip,
                      .c = m->c,
                      .alpha = m->alpha,
                      .addend = m->accumulate ? m->c : (fs_rows){(float *)m->bias, 0},
                      .epilogue = m->epilogue};
}

/* Sums the block's columns by multiplying a row of ones by it, while it is in cache. */
static void sum_columns(const plan *p, fs_matmul_args m, fs_rows b, int64_t b_strip) {
    float one = p->kernels->one;
    if (!m.b_sums) return;
    m.rows = 1, m.a = (fs_matrix){&one, 0, 0}, m.c = (fs_rows){m.b_sums, 0}, m.bias = NULL;
    m.epilogue = (fs_epilogue){0};
    m.depth = words(p, m.depth);
    fs_block block = block_of(&m, b, b_strip);
    p->kernels->multiply(&block);
}

static void multiply_packed(const plan *p, const fs_matmul_args *m, float *scratch) {
    const fs_rows b = {scratch, p->kernels->strip_width},
                  a = {scratch + p->packed_b_floats, fs_spread_row(p->depth_step)};
    const int64_t b_strip = b.row * words(p, m->depth), parts = packs_a(p) ? fs_ceil_div(m->rows, PACKED_ROWS) : 1;
    if (m->bfloat16_b.words) p->kernels->pack_bfloat16(scratch, b_strip, &m->bfloat16_b, m->depth, m->cols);
    else if (in_pairs(p)) p->kernels->pair_strips(b, b_strip, m->b, m->depth, m->cols);
    else p->kernels->pack(b, b.row, b_strip, m->b, m->depth, m->cols);
    sum_columns(p, *m, b, b_strip);

    for (int64_t i = 0; i < parts; i++) {
        const fs_matmul_args part =
            some_rows(*m, fs_part_start(m->rows, parts, i), fs_part_start(m->rows, parts, i + 1));
        fs_block block = block_of(&part, b, b_strip);
        block.cold = true;
        if (in_pairs(p)) {
            p->kernels->multiply_rounding_a(&block, a.data);
            continue;
        }
        if (packs_a(p)) {
            p->kernels->pack(a, part.depth, 0, part.a, part.rows, part.depth);
            block.a = fs_as_matrix(a);
        }
        p->kernels->multiply(&block);
    }
}

/* This block of b begins at `strips`. With few rows, reading b dominates, so each strip prefetches the next. */
static void multiply_prepacked(const plan *p, const fs_matmul_args *m, const float *strips) {
    const int64_t width = p->kernels->strip_width, b_strip = width * p->matmul.depth;
    const bool by_strips = p->matmul.rows <= STRIP_ROWS;
    const int64_t step = by_strips ? width : m->cols;
    for (int64_t col = 0; col < m->cols; col += step) {
        const fs_matmul_args part = some_cols(*m, col, col + step);
        fs_block block = block_of(&part, (fs_rows){(float *)strips + col / width * b_strip, width}, b_strip);
        block.cold = !by_strips;
        block.upcoming_is_cold = by_strips;
        if (by_strips) block.upcoming = block.b.data + b_strip, block.upcoming_floats = width * m->depth;
        p->kernels->multiply(&block);
    }
}

static void multiply_in_place(const plan *p, const fs_matmul_args *m, float *scratch) {
    const int64_t whole = m->cols - m->cols % p->kernels->lanes;
    const fs_matmul_args body = some_cols(*m, 0, whole), tail = some_cols(*m, whole, m->cols);
    fs_block block = block_of(&body, (fs_rows){m->b.data, m->b.row}, p->kernels->strip_width);
    block.b_goes_on = p->matmul.depth * p->matmul.cols >= LARGE_B;
    p->kernels->multiply(&block);
    sum_columns(p, body, block.b, block.b_strip);
    if (tail.cols) multiply_packed(p, &tail, scratch); /* a whole vector would read past the end */
}

static void run_task(const void *job, int64_t index, void *scratch) {
    const plan *p = job;
    const fs_matmul_args task = task_matmul(p, index);
    int64_t first = 0;
    do { /* once even for an empty depth, which leaves the bias or zeros */
        const int64_t end = first + p->depth_step;
        const fs_matmul_args m = some_depth(task, first, end);
        if (p->access == DOTS) {
            const fs_block block = block_of(&m, (fs_rows){m.b.data, m.b.col}, 0);
            p->kernels->multiply_by_dots(&block);
            if (m.epilogue.activation) p->kernels->finish(&m.epilogue, m.c, m.rows, m.cols);
        } else if (p->access == STRIPS) {
            const fs_block block = block_of(&m, (fs_rows){0}, 0);
            p->kernels->multiply_strips(&block, &m.bfloat16_b);
            if (m.epilogue.activation) p->kernels->finish(&m.epilogue, m.c, m.rows, m.cols);
        } else if (p->access == ROWS) {
            const fs_block block = block_of(&m, (fs_rows){m.b.data, m.b.row}, 0);
            p->kernels->multiply_by_rows(&block);
        } else if (p->access == PREPACKED) {
            multiply_prepacked(p, &m, m.packed_b + first * p->kernels->strip_width);
        } else if (p->access == IN_PLACE) {
            multiply_in_place(p, &m, scratch);
        } else {
            multiply_packed(p, &m, scratch);
        }
        first = end;
    } while (first < task.depth);
}

/* The rows run over c, then b_sums. */
static void add_slices(const void *job, int64_t first, int64_t end) {
    const plan *p = job;
    const fs_matmul_args *m = &p->matmul;
    for (int64_t slice = 1; slice < p->slices; slice++)
        for (int64_t i = first; i < end; i++)
            p->kernels->add_scaled(i < m->rows ? fs_at(m->c, i, 0) : m->b_sums, fs_at(slice_sums(p, slice), i, 0), 1,
                                   m->cols);
}

/* ---- The plan ---- */

static bool reads_strips(const fs_matmul_args *m, const fs_kernels *kernels) {
    const int64_t most_rows = kernels->pair_strips ? PAIRED_STRIP_ROWS : WIDENING_ROWS;
    return m->bfloat16_b.words && !m->bfloat16_b.transposed && m->rows <= most_rows;
}

static void choose_block(plan *p) {
    const fs_matmul_args *m = &p->matmul;
    const int64_t width = p->kernels->strip_width, depth = fs_max(m->depth, 1);
    const bool few_rows = m->rows <= FEW_ROWS && !m->b_sums;
    const int64_t unpacked_rows = depth * m->cols >= LARGE_B && m->a.col == 1 ? SEVERAL_ROWS : FS_TILE_ROWS;
    const int64_t pairs_of_parts = depth * fs_min(m->cols, UNPACKED_RUN) / (2 * STREAMED_PART);
    if (reads_strips(m, p->kernels)) p->access = STRIPS;
    else if (in_pairs(p) || m->bfloat16_b.words) p->access = PACKED;
    else if (m->packed_b) p->access = PREPACKED;
    else if (m->b.col == 1 && few_rows && pairs_of_parts > 1 && m->cols >= SHORTEST_STREAMED_ROW) p->access = ROWS;
    else if (m->b.col == 1 && m->rows <= unpacked_rows) p->access = IN_PLACE;
    else if (m->b.row == 1 && m->a.col == 1 && few_rows) p->access = DOTS;
    else p->access = PACKED;

    if (p->access == ROWS) { /* split by depth, so that each task reads contiguous memory */
        p->depth_step = fs_ceil_div(depth, fs_min(2 * pairs_of_parts, MOST_SLICES));
        p->slices = fs_ceil_div(depth, p->depth_step);
        p->block_cols = UNPACKED_RUN;
        return;
    }

    int64_t deepest = packs_a(p) ? (in_pairs(p) ? 2 : 1) * DEPTH_TRANSPOSED : DEPTH;
    const bool in_blocks = p->access == PACKED || (p->access == PREPACKED && m->rows > STRIP_ROWS);
    if (!in_blocks) deepest = p->access == IN_PLACE ? DEPTH_IN_PLACE : UNPACKED_RUN;
    if (p->access == STRIPS && in_pairs(p)) deepest = depth; /* some_depth could not skip in an a of pairs */
    p->depth_step = fs_ceil_div(depth, fs_ceil_div(depth, deepest));
    if (p->depth_step < depth) p->depth_step = fs_round_up(p->depth_step, FS_LINE_FLOATS);

    const int64_t floats = fs_cache_bytes() * CACHE_PERCENT / 100 / (int64_t)sizeof(float);
    p->block_cols = in_blocks ? fs_max(floats / words(p, p->depth_step) / width, 1) * width : UNPACKED_RUN;

    /* With a small c and a long depth, there is little else to divide among the threads. */
    const bool can_slice = p->access == PACKED || p->access == IN_PLACE;
    const bool sliced = can_slice && !m->epilogue.activation && m->rows * m->cols <= SLICED_OUTPUT;
    p->slices = sliced ? fs_max(fs_min(depth / SLICE_DEPTH, MOST_SLICES), 1) : 1;
}

/* Splits c into a grid. Every split makes some task read an operand again, so the longer side is split first. It stops
 * once there are plenty of parts, or the parts are small and divide evenly among the threads. */
static void choose_parts(plan *p, int threads) {
    const fs_matmul_args *m = &p->matmul;
    p->col_parts = fs_ceil_div(m->cols, p->block_cols);
    p->row_parts = 1;
    if (p->access == ROWS) { /* splitting b's rows breaks the stream, so do it as little as possible */
        p->col_parts = fs_max(p->col_parts, fs_min(fs_ceil_div(fs_fewest_tasks(threads), p->slices), strips(p)));
        return;
    }
    while (threads > 1) {
        int64_t parts = p->row_parts * p->col_parts * p->slices, rows = m->rows / p->row_parts,
                cols = m->cols / p->col_parts;
        bool small = fs_max(rows, cols) < 2 * AMPLE_SIDE, even = parts % threads == 0 || parts >= 4 * threads;
        if (parts >= TASKS_PER_THREAD * threads || (small && even && parts >= fs_fewest_tasks(threads))) return;
        bool rows_divide = rows >= 2 * FS_TILE_ROWS, cols_divide = p->col_parts < strips(p);
        if (cols_divide && (cols >= rows || !rows_divide)) p->col_parts++;
        else if (rows_divide) p->row_parts++;
        else return;
    }
}

static fs_status plan_and_run(const fs_matmul_args *m, const fs_kernels *kernels) {
    plan p = {.matmul = *m, .kernels = kernels};
    /* A matmul with few rows still has to read all of b. */
    const double vectors = (double)m->cols * (double)m->depth / (double)p.kernels->lanes;
    const int threads = fs_threads_for(vectors * (0.5 * (double)m->rows + 4));
    choose_block(&p);
    choose_parts(&p, threads);
    if (p.access == ROWS) p.matmul.epilogue = (fs_epilogue){0}; /* until the slices are added up */

    const int64_t packed_strips = p.access == PACKED ? fs_ceil_div(strips(&p), p.col_parts) : p.access == IN_PLACE;
    p.packed_b_floats = fs_round_up(packed_strips * p.kernels->strip_width * words(&p, p.depth_step), FS_LINE_FLOATS);
    const int64_t a_rows = packs_a(&p) ? PACKED_ROWS : in_pairs(&p) && p.access == PACKED ? FS_TILE_ROWS : 0;
    const int64_t scratch_floats = p.packed_b_floats + a_rows * fs_spread_row(p.depth_step);
    if (p.slices > 1) {
        p.partial_sums.row = fs_round_up(m->cols, FS_LINE_FLOATS);
        p.partial_sums.data = fs_alloc((size_t)((p.slices - 1) * (m->rows + 1) * p.partial_sums.row) * sizeof(float));
        if (!p.partial_sums.data) return FS_NO_MEMORY;
    }
    fs_status status = fs_parallel(run_task, &p, p.row_parts * p.col_parts * p.slices, threads,
                                   (size_t)scratch_floats * sizeof(float));
    if (p.slices > 1 && status == FS_OK)
        fs_parallel_ranges(add_slices, &p, m->rows + (m->b_sums != NULL), 0.3 * (double)(p.slices * m->cols));
    if (p.access == ROWS && m->epilogue.activation && status == FS_OK)
        p.kernels->finish(&m->epilogue, m->c, m->rows, m->cols);
    fs_free(p.partial_sums.data);
    return status;
}

typedef struct {
    const fs_kernels *kernels;
    fs_rows to;
    fs_matrix from;
    int64_t rows, cols;
} copy_job;

static void copy_rows(const void *context, int64_t first_group, int64_t end_group) {
    const copy_job *job = context;
    const int64_t first = first_group * FS_LINE_FLOATS, rows = fs_min(end_group * FS_LINE_FLOATS, job->rows) - first;
    job->kernels->pack(fs_rows_from(job->to, first, 0), job->cols, 0, fs_matrix_from(job->from, first, 0), rows,
                       job->cols);
}

void fs_copy_to_rows(fs_rows to, fs_matrix from, int64_t rows, int64_t cols) {
    const copy_job job = {fs_current_kernels(), to, from, rows, cols};
    fs_parallel_ranges(copy_rows, &job, fs_ceil_div(rows, FS_LINE_FLOATS), 10.0 * (double)cols);
}

static void pack_strips(const void *context, int64_t first, int64_t end) {
    const copy_job *job = context;
    const int64_t width = job->to.row, cols = fs_min(end * width, job->cols) - first * width;
    job->kernels->pack(fs_rows_from(job->to, first * job->rows, 0), width, width * job->rows,
                       fs_matrix_from(job->from, 0, first * width), job->rows, cols);
}

int64_t fs_strip_width(void) { return fs_current_kernels()->strip_width; }

void fs_pack(fs_matrix b, int64_t depth, int64_t cols, float *strips) {
    const copy_job job = {fs_current_kernels(), {strips, fs_strip_width()}, b, depth, cols};
    fs_parallel_ranges(pack_strips, &job, fs_ceil_div(cols, job.to.row), (double)(depth * job.to.row));
}

typedef struct {
    const fs_kernels *kernels;
    const fs_matmul_args *matmul;
    fs_rows transposed; /* of a b */
} transpose_job;

static void transpose_back(const void *context, int64_t first, int64_t end) {
    const transpose_job *job = context;
    const fs_matmul_args m = some_cols(*job->matmul, first, end);
    for (int64_t i = 0; i < m.rows; i++) {
        float *c = fs_at(m.c, i, 0);
        const float *addend = m.accumulate ? c : m.bias;
        for (int64_t j = 0; j < m.cols; j++) c[j] = *fs_at(job->transposed, first + j, i) + (addend ? addend[j] : 0);
    }
    if (m.epilogue.activation) job->kernels->finish(&m.epilogue, m.c, m.rows, m.cols);
}

/* Computes c^T = b^T a^T, so that a matrix b with contiguous columns is read in place, without packing. */
static fs_status multiply_transposed(const fs_matmul_args *m, const fs_kernels *kernels) {
    const transpose_job job = {kernels, m, {fs_alloc((size_t)(m->cols * m->rows) * sizeof(float)), m->rows}};
    if (!job.transposed.data) return FS_NO_MEMORY;
    const fs_matmul_args swapped = {.rows = m->cols,
                                    .cols = m->rows,
                                    .depth = m->depth,
                                    .a = fs_transposed(m->b),
                                    .b = fs_transposed(m->a),
                                    .c = job.transposed,
                                    .alpha = m->alpha};
    const fs_status status = plan_and_run(&swapped, kernels);
    if (status == FS_OK) fs_parallel_ranges(transpose_back, &job, m->cols, 2.0 * (double)m->rows);
    fs_free(job.transposed.data);
    return status;
}

static fs_status multiply_with(fs_matmul_args m, const fs_kernels *kernels) {
    const bool several_rows = m.rows > FEW_ROWS && m.rows <= SEVERAL_ROWS && !m.b_sums && !m.packed_b;
    if (several_rows && m.b.col != 1 && m.depth * m.cols >= LARGE_B) return multiply_transposed(&m, kernels);
    if (m.a.col == 1 || m.cols < WIDE || m.rows * m.depth > SHARED_A_FLOATS) return plan_and_run(&m, kernels);

    fs_rows a = {.row = fs_spread_row(m.depth)};
    if (!(a.data = fs_alloc((size_t)(m.rows * a.row) * sizeof(float)))) return FS_NO_MEMORY;
    fs_copy_to_rows(a, m.a, m.rows, m.depth);
    m.a = fs_as_matrix(a);
    fs_status status = plan_and_run(&m, kernels);
    fs_free(a.data);
    return status;
}

/* The few rows of a are rounded once, for all the tasks. */
static fs_status multiply_paired_strips(fs_matmul_args m, const fs_kernels *kernels) {
    fs_rows pairs = {.row = fs_spread_row(fs_paired_depth(m.depth))};
    if (!(pairs.data = fs_alloc((size_t)(m.rows * pairs.row) * sizeof(float)))) return FS_NO_MEMORY;
    kernels->pair_rows(pairs, m.a, m.rows, m.depth);
    m.a = fs_as_matrix(pairs);
    const fs_status status = plan_and_run(&m, kernels);
    fs_free(pairs.data);
    return status;
}

fs_status fs_matmul(const fs_matmul_args *matmul) {
    fs_matmul_args m = *matmul;
    if (m.cols == 0) return FS_OK;
    /* A b that is stored in bfloat16 needs no rounding, so even one row gains. */
    const bool is_ready = m.bfloat16_b.words && !m.bfloat16_b.transposed && m.rows > 0;
    const fs_kernels *for_pairs = fs_kernels_for_pairs(is_ready ? FS_SHORTEST_ROUNDED_MATMUL : m.rows, m.cols, m.depth);
    const fs_kernels *kernels = for_pairs ? for_pairs : fs_current_kernels();
    if (for_pairs && reads_strips(&m, kernels)) return multiply_paired_strips(m, kernels);
    if (m.bfloat16_b.words) return plan_and_run(&m, kernels);
    if (for_pairs || m.b_sums || m.a.col != 1) m.packed_b = NULL;
    return multiply_with(m, kernels);
}
