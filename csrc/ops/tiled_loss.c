/* The loss of x W + b for a narrow x, where moving the logits costs as much as computing them.
 *
 * Forward exponentiates each tile of classes against its own row maxima while the tile is in cache,
 * then works out the factor that makes it part of the whole softmax. Backward reads each tile once
 * and feeds both matmuls from it. A task's tiles add into a dx of its own, and those are summed in
 * order, so the runs of tiles depend on the shape alone. If there are too few runs for the threads, the two matmuls are
 * separated: a task computes one tile's gradient of the weights, or one run's dx for some rows.
 */
#include <math.h>
#include <string.h>

#include "ops/shared.h"

enum { TILE = FS_CLASS_TILE, FORWARD_ROWS = 48, BACKWARD_ROWS = 192, TILES_PER_TASK = 4, MOST_TASKS = 16 };

typedef struct {
    const fs_kernels *kernels;
    fs_rounded_multiply multiply_rounded; /* NULL in float32 */
    int64_t tile_floats;                  /* of a task's scratch. The rest is for rounding. */
    const fs_tiled_loss *loss;
    int64_t tiles;

    const float *bias;
    float *sums, *spreads; /* (tiles, R): of the exps, and of max - logit if smoothing needs it */
    double *losses;

    float weight;
    bool accumulate;
    fs_rows dx, partial_dx; /* the latter (tasks - 1, R, D) */
    fs_matrix dweights;
    float *dbias;
    fs_rows x_transposed; /* (D + 1, R); the last row is ones, and yields dbias */
    int64_t tasks;
    int64_t row_blocks; /* of BACKWARD_ROWS */
} job;

static int64_t tile_cols(const job *j, int64_t tile) { return fs_min(TILE, j->loss->classes - tile * TILE); }
static fs_rows tile_exps(const job *j, int64_t tile) {
    return (fs_rows){j->loss->exps + tile * j->loss->rows * TILE, TILE};
}

/* Queues a prefetch for a tile of the weights, or of their gradient, if there is such a tile. */
static void enqueue_tile(fs_fetch_queue *queue, const job *j, fs_matrix x, int64_t tile) {
    if (tile == j->tiles || !x.data) return;
    x = fs_matrix_from(x, 0, tile * TILE);
    if (x.col == 1) fs_enqueue(queue, (fs_rows){x.data, x.row}, 0, j->loss->width, tile_cols(j, tile));
    else fs_enqueue(queue, (fs_rows){x.data, x.col}, 0, tile_cols(j, tile), j->loss->width);
}

static int threads_for(const job *j, int matmuls) {
    return fs_threads_for(matmuls * (double)j->loss->rows * (double)j->loss->classes * (double)(j->loss->width + 16) /
                          (double)(2 * j->kernels->lanes));
}

static void multiply(const job *j, const fs_block *block, float *scratch) {
    if (j->multiply_rounded && fs_repays_rounding(block)) j->multiply_rounded(block, scratch + j->tile_floats);
    else j->kernels->multiply(block);
}

static size_t scratch_bytes(const job *j) {
    const int64_t side = fs_max(j->loss->width + 1, TILE); /* no matmul has a longer one */
    return (size_t)(j->tile_floats + (j->multiply_rounded ? fs_rounding_floats(side, side, side) : 0)) * sizeof(float);
}

/* ---- Forward. Until finish_rows, `factors` holds the maxima and `losses` the labels' logits. ---- */

static void forward_tile(const void *context, int64_t tile, void *scratch) {
    const job *j = context;
    const fs_tiled_loss *loss = j->loss;
    const int64_t cols = tile_cols(j, tile), strip = j->kernels->strip_width;
    const fs_rows packed = {scratch, strip}, exps = tile_exps(j, tile);
    j->kernels->pack(packed, strip, strip * loss->width, fs_matrix_from(loss->weights, 0, tile * TILE), loss->width,
                     cols);

    fs_fetch_queue queue;
    fs_empty_queue(&queue);
    for (int64_t first = 0; first < loss->rows; first += FORWARD_ROWS) {
        if (first + FORWARD_ROWS >= loss->rows) enqueue_tile(&queue, j, loss->weights, tile + 1);
        const fs_block block = {
            .rows = fs_min(FORWARD_ROWS, loss->rows - first),
            .cols = cols,
            .depth = loss->width,
            .a = fs_as_matrix(fs_rows_from(loss->x, first, 0)),
            .b = packed,
            .b_strip = strip * loss->width,
            .c = fs_rows_from(exps, first, 0),
            .alpha = 1,
            .addend = {j->bias ? (float *)j->bias + tile * TILE : NULL, 0},
            .cold = true,
            .queue = &queue,
        };
        multiply(j, &block, scratch);
        for (int64_t row = first; row < first + block.rows; row++) {
            const int64_t label = loss->labels[row] - tile * TILE;
            if (label >= 0 && label < cols) j->losses[row] = *fs_at(exps, row, label);
        }
        const int64_t at = tile * loss->rows + first;
        j->kernels->exponentiate_rows(block.c, block.rows, cols, loss->factors + at, j->sums + at,
                                      loss->smoothing ? j->spreads + at : NULL);
    }
}

static void finish_rows(const void *context, int64_t first, int64_t end) {
    const job *j = context;
    const fs_tiled_loss *loss = j->loss;
    const int64_t R = loss->rows;
    const double s = loss->smoothing;
    for (int64_t row = first; row < end; row++) {
        float *factors = loss->factors + row, max = factors[0];
        for (int64_t tile = 1; tile < j->tiles; tile++) max = factors[tile * R] > max ? factors[tile * R] : max;
        double sum = 0, spread = 0;
        for (int64_t tile = 0; tile < j->tiles; tile++) {
            if (s)
                spread += j->spreads[tile * R + row] + (double)tile_cols(j, tile) * ((double)max - factors[tile * R]);
            factors[tile * R] = expf(factors[tile * R] - max);
            sum += (double)factors[tile * R] * j->sums[tile * R + row];
        }
        const float inverse = (float)(1 / sum);
        for (int64_t tile = 0; tile < j->tiles; tile++) factors[tile * R] *= inverse;
        j->losses[row] = log(sum) + (1 - s) * (max - j->losses[row]) + s * spread / (double)loss->classes;
    }
}

fs_status fs_tiled_loss_forward(const fs_tiled_loss *loss, const float *bias, double *losses) {
    job j = {.kernels = fs_current_kernels(),
             .multiply_rounded = fs_rounded_multiply_in_use(),
             .tile_floats = loss->width * TILE,
             .loss = loss,
             .tiles = fs_ceil_div(loss->classes, TILE),
             .bias = bias,
             .losses = losses};
    if (!(j.sums = fs_alloc((size_t)(2 * j.tiles * loss->rows) * sizeof(float)))) return FS_NO_MEMORY;
    j.spreads = j.sums + j.tiles * loss->rows;
    fs_status status = fs_parallel(forward_tile, &j, j.tiles, threads_for(&j, 1), scratch_bytes(&j));
    if (status == FS_OK) fs_parallel_ranges(finish_rows, &j, loss->rows, 30.0 * (double)j.tiles);
    fs_free(j.sums);
    return status;
}

/* ---- Backward ---- */

static int64_t padded_width(const job *j) { return fs_round_up(j->loss->width, j->kernels->strip_width); }
static fs_rows task_dx(const job *j, int64_t task) {
    return task ? fs_rows_from(j->partial_dx, (task - 1) * j->loss->rows, 0) : j->dx;
}

/* dlogits (rows, TILE) = weight * (softmax - target) */
static void logit_gradient(const job *j, int64_t tile, int64_t first, int64_t rows, fs_rows dlogits) {
    const fs_tiled_loss *loss = j->loss;
    const int64_t cols = tile_cols(j, tile);
    const float uniform = j->weight * loss->smoothing / (float)loss->classes;
    for (int64_t i = 0; i < rows; i++) {
        const int64_t row = first + i, label = loss->labels[row] - tile * TILE;
        float *out = fs_at(dlogits, i, 0);
        j->kernels->scale_and_shift(out, fs_at(tile_exps(j, tile), row, 0),
                                    j->weight * loss->factors[tile * loss->rows + row], -uniform, cols);
        if (label >= 0 && label < cols) out[label] -= j->weight * (1 - loss->smoothing);
        if (cols < TILE) memset(out + cols, 0, (size_t)(TILE - cols) * sizeof(float)); /* read in whole vectors */
    }
}

static void deliver(const job *j, fs_rows to, fs_rows from, int64_t rows, int64_t cols) {
    for (int64_t i = 0; i < rows; i++) {
        if (j->accumulate) j->kernels->add_scaled(fs_at(to, i, 0), fs_at(from, i, 0), 1, cols);
        else memcpy(fs_at(to, i, 0), fs_at(from, i, 0), (size_t)cols * sizeof(float));
    }
}

static void deliver_dweights(const job *j, int64_t tile, fs_rows dweights, float *scratch) {
    const int64_t D = j->loss->width, cols = tile_cols(j, tile);
    if (j->dbias) deliver(j, (fs_rows){j->dbias + tile * TILE, 0}, fs_rows_from(dweights, D, 0), 1, cols);
    if (!j->dweights.data) return;
    const fs_matrix target = fs_matrix_from(j->dweights, 0, tile * TILE);
    if (target.col == 1) {
        deliver(j, (fs_rows){target.data, target.row}, dweights, D, cols);
    } else { /* a tied weight's gradient is Fortran-ordered */
        const fs_rows swapped = {scratch, padded_width(j)};
        j->kernels->pack(swapped, D, 0, fs_transposed(fs_as_matrix(dweights)), cols, D);
        deliver(j, (fs_rows){target.data, target.col}, swapped, cols, D);
    }
}

enum { FOR_WEIGHTS = 1, FOR_X = 2 };

typedef struct {
    int matmuls;
    int64_t first_row, end_row; /* all of them, for the weights */
    fs_rows dx;
} share;

static void backward_tile(const job *j, int64_t tile, share own, bool dx_started, float *scratch) {
    const fs_tiled_loss *loss = j->loss;
    int matmuls = own.matmuls;
    const int64_t D = loss->width, cols = tile_cols(j, tile), strip = j->kernels->strip_width;
    const fs_rows dlogits = {scratch, TILE}, dweights = fs_rows_from(dlogits, BACKWARD_ROWS, 0);
    const fs_rows packed = {fs_at(dweights, D + 1, 0), strip};
    const int64_t first_wanted = j->dweights.data ? 0 : D, end_wanted = j->dbias ? D + 1 : D; /* rows of dweights */
    const fs_rows wanted = fs_rows_from(dweights, first_wanted, 0);
    if (first_wanted == end_wanted) matmuls &= FOR_X;
    if (matmuls & FOR_X)
        j->kernels->pack(packed, strip, strip * cols, fs_transposed(fs_matrix_from(loss->weights, 0, tile * TILE)),
                         cols, D);

    for (int64_t first = own.first_row; first < own.end_row; first += BACKWARD_ROWS) {
        const int64_t rows = fs_min(BACKWARD_ROWS, loss->rows - first);
        fs_fetch_queue queue;
        fs_empty_queue(&queue);
        const int64_t next_row = first + rows < own.end_row ? first + rows : loss->rows + own.first_row; /* next tile */
        fs_enqueue(&queue, tile_exps(j, tile), next_row, fs_min(BACKWARD_ROWS, loss->rows), TILE);
        if (first + rows == own.end_row) {
            if (matmuls & FOR_WEIGHTS) enqueue_tile(&queue, j, j->dweights, tile);
            if (matmuls & FOR_X) enqueue_tile(&queue, j, loss->weights, tile + 1);
        }
        const fs_rows dx_rows = fs_rows_from(own.dx, first, 0);
        logit_gradient(j, tile, first, rows, dlogits);
        const fs_block into_weights = {
            .rows = end_wanted - first_wanted,
            .cols = cols,
            .depth = rows,
            .a = fs_as_matrix(fs_rows_from(j->x_transposed, first_wanted, first)),
            .b = dlogits,
            .b_strip = strip,
            .c = wanted,
            .alpha = 1,
            .addend = first ? wanted : (fs_rows){0},
            .queue = &queue,
        };
        const fs_block into_x = {
            .rows = rows,
            .cols = D,
            .depth = cols,
            .a = fs_as_matrix(dlogits),
            .b = packed,
            .b_strip = strip * cols,
            .c = dx_rows,
            .alpha = 1,
            .addend = dx_started ? dx_rows : (fs_rows){0},
            .cold = true,
            .queue = &queue,
        };
        if (matmuls & FOR_WEIGHTS) multiply(j, &into_weights, scratch);
        if (matmuls & FOR_X) multiply(j, &into_x, scratch);
    }
    if (matmuls & FOR_WEIGHTS) deliver_dweights(j, tile, dweights, packed.data);
}

static void backward_run(const job *j, int64_t task, share own, float *scratch) {
    const int64_t first = fs_part_start(j->tiles, j->tasks, task), end = fs_part_start(j->tiles, j->tasks, task + 1);
    for (int64_t tile = first; tile < end; tile++) backward_tile(j, tile, own, tile > first, scratch);
}

static void backward_together(const void *context, int64_t task, void *scratch) {
    const job *j = context;
    backward_run(j, task, (share){FOR_WEIGHTS | FOR_X, 0, j->loss->rows, task_dx(j, task)}, scratch);
}

static void backward_apart(const void *context, int64_t index, void *scratch) {
    const job *j = context;
    const int64_t task = index / j->row_blocks, first_row = index % j->row_blocks * BACKWARD_ROWS, R = j->loss->rows;
    if (task < j->tasks)
        backward_run(j, task, (share){FOR_X, first_row, fs_min(first_row + BACKWARD_ROWS, R), task_dx(j, task)},
                     scratch);
    else backward_tile(j, index - j->tasks * j->row_blocks, (share){FOR_WEIGHTS, 0, R, j->dx}, false, scratch);
}

static void add_partial_dx(const void *context, int64_t first, int64_t end) {
    const job *j = context;
    for (int64_t task = 1; task < j->tasks; task++)
        for (int64_t row = first; row < end; row++)
            j->kernels->add_scaled(fs_at(j->dx, row, 0), fs_at(task_dx(j, task), row, 0), 1, j->loss->width);
}

fs_status fs_tiled_loss_backward(const fs_tiled_loss *loss, float weight, bool accumulate, fs_rows dx,
                                 fs_matrix dweights, float *dbias) {
    const int64_t R = loss->rows, D = loss->width;
    job j = {.kernels = fs_current_kernels(),
             .multiply_rounded = fs_rounded_multiply_in_use(),
             .loss = loss,
             .tiles = fs_ceil_div(loss->classes, TILE),
             .weight = weight,
             .accumulate = accumulate,
             .dx = dx,
             .dweights = dweights,
             .dbias = dbias};
    j.tasks = fs_min(fs_ceil_div(j.tiles, TILES_PER_TASK), MOST_TASKS);
    j.row_blocks = fs_ceil_div(R, BACKWARD_ROWS);
    j.x_transposed.row = fs_spread_row(R);
    j.partial_dx.row = fs_round_up(D, FS_LINE_FLOATS);
    const int64_t floats = (D + 1) * j.x_transposed.row + (j.tasks - 1) * R * j.partial_dx.row;
    if (!(j.x_transposed.data = fs_alloc((size_t)floats * sizeof(float)))) return FS_NO_MEMORY;
    j.partial_dx.data = fs_at(j.x_transposed, D + 1, 0);

    if (dweights.data) fs_copy_to_rows(j.x_transposed, fs_transposed(fs_as_matrix(loss->x)), D, R);
    for (int64_t row = 0; row < R; row++) *fs_at(j.x_transposed, D, row) = 1;
    j.tile_floats = (BACKWARD_ROWS + D + 1 + padded_width(&j)) * TILE;
    const int threads = threads_for(&j, 2);
    const bool apart = j.tasks < fs_fewest_tasks(threads);
    const int64_t count = apart ? j.tasks * j.row_blocks + (dweights.data || dbias ? j.tiles : 0) : j.tasks;
    fs_status status = fs_parallel(apart ? backward_apart : backward_together, &j, count, threads, scratch_bytes(&j));
    if (status == FS_OK) fs_parallel_ranges(add_partial_dx, &j, R, 0.5 * (double)(j.tasks * D));
    fs_free(j.x_transposed.data);
    return status;
}
