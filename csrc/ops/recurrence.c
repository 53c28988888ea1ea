/* The time loop of a recurrent layer.
 *
 * The weights are packed once, into panels of FS_PANEL columns that hold everything some hidden
 * units need. One piece of work multiplies by one panel and runs the cell on the result at once.
 *
 * If the panels fit in a core's cache, each thread takes some sequences through all their steps
 * and never waits. Otherwise the threads divide the panels, and meet after each step. The bits are
 * the same either way.
 */
#include <string.h>

#include "runtime/runtime.h"
#include "simd/control.h"

enum { DEPTH_STEP = 352 }; /* rows of a panel that are used while the next ones are fetched */

typedef struct loop loop;
struct loop {
    const fs_recurrence *recurrence;
    const fs_kernels *kernels;
    int64_t gates;

    float *packed; /* (panels, depth, FS_PANEL) */
    int64_t panels, depth;
    int64_t units; /* hidden units a panel */

    void (*advance)(const loop *l, int64_t turn, int64_t panel, int64_t first_row, int64_t rows, float *product);
    int64_t turns, turn; /* steps in the order that they are taken */
    int64_t row_parts;
    bool streamed; /* the panels do not stay in cache */

    float *h0, *hs; /* in backward, their gradients */
    float *dgates, *dmemory;
};

int fs_cell_gates(fs_cell cell) { return cell == FS_CELL_LSTM ? 4 : 1; }

static fs_rows panel_rows(const loop *l, int64_t panel) {
    return (fs_rows){l->packed + panel * l->depth * FS_PANEL, FS_PANEL};
}
static int64_t panel_units(const loop *l, int64_t panel) {
    return fs_min(l->units, l->recurrence->width - panel * l->units);
}

/* Step t of an array (N, steps, width), from the given row and column. */
static fs_rows at_step(float *x, int64_t steps, int64_t width, int64_t t, int64_t row, int64_t col) {
    return (fs_rows){x + (row * steps + t) * width + col, steps * width};
}

/* product (rows, cols) = a (rows, depth) times the panel */
static void multiply_panel(const loop *l, int64_t panel, fs_rows a, int64_t rows, int64_t cols, fs_rows product) {
    for (int64_t first = 0; first < l->depth; first += DEPTH_STEP) {
        fs_block block = {
            .rows = rows,
            .cols = cols,
            .depth = fs_min(DEPTH_STEP, l->depth - first),
            .a = fs_as_matrix(fs_rows_from(a, 0, first)),
            .b = fs_rows_from(panel_rows(l, panel), first, 0),
            .b_strip = l->kernels->strip_width,
            .c = product,
            .alpha = 1,
            .addend = first ? product : (fs_rows){0},
        };
        if (l->streamed) block.upcoming = fs_at(block.b, block.depth, 0), block.upcoming_floats = DEPTH_STEP * FS_PANEL;
        l->kernels->multiply(&block);
    }
}

static fs_cell_step cell_step(const loop *l, int64_t t, int64_t panel, int64_t first_row, int64_t rows,
                              float *product) {
    const fs_recurrence *r = l->recurrence;
    const int64_t T = r->steps, H = r->width, unit = panel * l->units;
    fs_cell_step step = {
        .rows = rows,
        .units = panel_units(l, panel),
        .gate_stride = H,
        .recurrent = {product, FS_PANEL},
        .gates = at_step(r->gates, T, l->gates * H, t, first_row, unit),
        .h = at_step(l->hs, T, H, t, first_row, unit),
    };
    if (r->memory) step.memory = at_step(r->memory, T + 1, H, t, first_row, unit);
    if (l->dgates) step.dgates = at_step(l->dgates, T, l->gates * H, t, first_row, unit);
    if (l->dmemory) step.dmemory = at_step(l->dmemory, 1, H, 0, first_row, unit);
    return step;
}

/* ---- Forward: a panel holds every gate of its units, one gate after another ---- */

static void pack_forward(const void *job, int64_t first, int64_t end) {
    const loop *l = job;
    const fs_recurrence *r = l->recurrence;
    const int64_t columns = fs_min(end * l->units, r->width) - first * l->units;
    if (columns % l->units) memset(panel_rows(l, end - 1).data, 0, (size_t)l->depth * FS_PANEL * sizeof(float));
    for (int64_t gate = 0; gate < l->gates; gate++)
        l->kernels->pack(fs_rows_from(panel_rows(l, first), 0, gate * l->units), l->units, l->depth * FS_PANEL,
                         fs_matrix_from(r->weights, 0, gate * r->width + first * l->units), l->depth, columns);
}

static void step_forward(const loop *l, int64_t t, int64_t panel, int64_t first_row, int64_t rows, float *product) {
    const fs_recurrence *r = l->recurrence;
    const fs_cell_step step = cell_step(l, t, panel, first_row, rows, product);
    fs_rows h =
        t ? at_step(l->hs, r->steps, r->width, t - 1, first_row, 0) : at_step(l->h0, 1, r->width, 0, first_row, 0);
    multiply_panel(l, panel, h, rows, fs_round_up((l->gates - 1) * l->units + step.units, l->kernels->lanes),
                   step.recurrent);
    l->kernels->cell_forward[r->cell](&step);
}

/* ---- Backward: a panel holds its units' columns of the transposed weights ---- */

static void pack_backward(const void *job, int64_t first, int64_t end) {
    const loop *l = job;
    const fs_recurrence *r = l->recurrence;
    l->kernels->pack(panel_rows(l, first), FS_PANEL, l->depth * FS_PANEL,
                     fs_matrix_from(fs_transposed(r->weights), 0, first * FS_PANEL), l->depth,
                     fs_min(end * FS_PANEL, r->width) - first * FS_PANEL);
}

/* The extra turn at the end, t = -1, carries the gradient into h0. */
static void step_backward(const loop *l, int64_t turn, int64_t panel, int64_t first_row, int64_t rows, float *product) {
    const fs_recurrence *r = l->recurrence;
    const int64_t t = r->steps - 1 - turn;
    const fs_rows dh =
        t < 0 ? at_step(l->h0, 1, r->width, 0, first_row, panel * FS_PANEL) : (fs_rows){product, FS_PANEL};
    if (turn == 0) memset(product, 0, (size_t)rows * FS_PANEL * sizeof(float));
    else
        multiply_panel(l, panel, at_step(l->dgates, r->steps, l->depth, t + 1, first_row, 0), rows,
                       panel_units(l, panel), dh);
    if (t < 0) return;
    const fs_cell_step step = cell_step(l, t, panel, first_row, rows, product);
    l->kernels->cell_backward[r->cell](&step);
}

/* ---- The two ways to share out the work ---- */

static void run_sequences(const void *job, int64_t index, void *scratch) {
    const loop *l = job;
    const int64_t first = fs_part_start(l->recurrence->batch, l->row_parts, index);
    const int64_t rows = fs_part_start(l->recurrence->batch, l->row_parts, index + 1) - first;
    for (int64_t turn = 0; turn < l->turns; turn++)
        for (int64_t panel = 0; panel < l->panels; panel++) l->advance(l, turn, panel, first, rows, scratch);
}

static void run_panel(const void *job, int64_t index, void *scratch) {
    const loop *l = job;
    const int64_t part = index % l->row_parts, first = fs_part_start(l->recurrence->batch, l->row_parts, part);
    l->advance(l, l->turn, index / l->row_parts, first,
               fs_part_start(l->recurrence->batch, l->row_parts, part + 1) - first, scratch);
}

static fs_status run_loop(loop *l, fs_range_task pack) {
    enum { MOST_ROWS = 16 * FS_TILE_ROWS };
    const int64_t batch = l->recurrence->batch;
    l->panels = fs_ceil_div(l->recurrence->width, l->units);
    const int64_t panel_floats = l->depth * FS_PANEL, bytes = l->panels * panel_floats * (int64_t)sizeof(float);
    if (!(l->packed = fs_alloc((size_t)bytes))) return FS_NO_MEMORY;
    fs_parallel_ranges(pack, l, l->panels, 0.5 * (double)panel_floats);

    const double step_cycles = (double)(l->panels * panel_floats / l->kernels->lanes) * (0.5 * (double)batch + 2);
    const size_t scratch_bytes = MOST_ROWS * FS_PANEL * sizeof(float);
    fs_status status = FS_OK;
    l->streamed = bytes > fs_cache_bytes() / 2;
    if (!l->streamed) {
        int threads = fs_threads_for(step_cycles * (double)l->turns);
        l->row_parts = fs_min(fs_round_up(fs_ceil_div(batch, MOST_ROWS), threads), batch);
        status = fs_parallel(run_sequences, l, l->row_parts, threads, scratch_bytes);
    } else {
        int threads = fs_threads_for(step_cycles);
        l->row_parts = fs_max(fs_ceil_div(batch, MOST_ROWS),
                              fs_min(fs_ceil_div(threads, l->panels), fs_ceil_div(batch, FS_TILE_ROWS)));
        for (l->turn = 0; l->turn < l->turns && status == FS_OK; l->turn++)
            status = fs_parallel(run_panel, l, l->panels * l->row_parts, threads, scratch_bytes);
    }
    fs_free(l->packed);
    return status;
}

fs_status fs_recurrence_forward(const fs_recurrence *r, const float *h0, float *hs) {
    if (r->batch == 0 || r->steps == 0 || r->width == 0) return FS_OK;
    const int gates = fs_cell_gates(r->cell);
    loop l = {.recurrence = r,
              .kernels = fs_current_kernels(),
              .gates = gates,
              .depth = r->width,
              .units = FS_PANEL / gates,
              .advance = step_forward,
              .turns = r->steps,
              .h0 = (float *)h0,
              .hs = hs};
    return run_loop(&l, pack_forward);
}

fs_status fs_recurrence_backward(const fs_recurrence *r, const float *dhs, float *dgates, float *dh0) {
    const size_t state_bytes = (size_t)(r->batch * r->width) * sizeof(float);
    if (state_bytes == 0) return FS_OK;
    if (r->steps == 0) {
        memset(dh0, 0, state_bytes);
        return FS_OK;
    }
    const int gates = fs_cell_gates(r->cell);
    loop l = {.recurrence = r,
              .kernels = fs_current_kernels(),
              .gates = gates,
              .depth = gates * r->width,
              .units = FS_PANEL,
              .advance = step_backward,
              .turns = r->steps + 1,
              .h0 = dh0,
              .hs = (float *)dhs,
              .dgates = dgates};
    if (!(l.dmemory = fs_alloc(state_bytes))) return FS_NO_MEMORY;
    memset(l.dmemory, 0, state_bytes);
    fs_status status = run_loop(&l, pack_backward);
    fs_free(l.dmemory);
    return status;
}
