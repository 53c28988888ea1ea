/* The time loop of a recurrent layer.
 *
 * The weights are packed once, into panels of FS_PANEL columns that hold everything some hidden
 * units need. A panel is stored as contiguous strips of the micro-kernel's width. One piece of work
 * multiplies by one panel and runs the cell on the result at once.
 *
 * A step has one stage for each matmul that must finish before the next can start. The GRU has two, since its reset
 * gate acts before the candidate's matmul. A phase is one stage of one step.
 *
 * If the panels fit in a core's cache, or the batch is large enough to repay fetching them, each thread takes some
 * sequences through all their phases and never waits. Otherwise the threads divide the panels, and synchronise after
 * each phase. The results are bit-identical either way.
 */
#include "ops/shared.h"
#include "simd/control.h"

enum {
    BLOCK_FLOATS = 352 * FS_PANEL, /* floats of a panel that are used while the next ones are prefetched */
    MOST_ROWS = 16 * FS_TILE_ROWS, /* the most rows of the batch in one piece of work */
    RESULT_BYTES = MOST_ROWS * FS_PANEL * sizeof(float), /* a thread's scratch */
};

/* Stage s has the gates from first_gate[s] up to first_gate[s + 1]. */
static const struct {
    int stages, first_gate[FS_MOST_STAGES + 1];
} CELLS[FS_CELL_KINDS] = {
    [FS_CELL_TANH] = {1, {0, 1}},
    [FS_CELL_LSTM] = {1, {0, 4}},
    [FS_CELL_GRU] = {2, {0, 2, 3}},
};

int fs_cell_gates(fs_cell cell) { return CELLS[cell].first_gate[CELLS[cell].stages]; }

typedef struct {
    const fs_kernels *kernels;
    int64_t width, gates, first_column;
    fs_matrix weights; /* (inputs, outputs): (H, gates H), or in backward its transpose */
    float *packed;     /* (panels, strips, depth, strip_width) */
    int64_t inputs, outputs, panels;
    int64_t depth; /* the inputs, or their pairs in bfloat16 */
    int64_t units; /* hidden units per panel */
    void (*cell)(const fs_cell_step *step);
} stage;

typedef struct loop loop;
struct loop {
    const fs_recurrence *recurrence;
    int64_t gate_columns; /* G H */
    int stage_count;
    stage stages[FS_MOST_STAGES];

    fs_rows (*input)(const loop *l, int64_t phase); /* (N, inputs) to multiply, or data NULL where that is zero */
    fs_rows pairs;                                  /* in bfloat16, the phase's input once it is rounded */
    void (*advance)(const loop *l, int64_t phase, int64_t panel, int64_t first_row, int64_t rows, float *result);
    int64_t phases, phase;
    int64_t row_parts;
    bool from_zero; /* the first h is zero, and so is the first step's matmul */
    bool streamed;  /* the panels do not stay in cache */

    float *hs;    /* in backward, its gradient */
    fs_state end; /* the last state; in backward, the gradient of the first */
    float *dgates;
};

static loop describe_loop(const fs_recurrence *r, bool backward) {
    loop l = {.recurrence = r, .gate_columns = fs_cell_gates(r->cell) * r->width, .stage_count = CELLS[r->cell].stages};
    for (int i = 0; i < l.stage_count; i++) {
        stage *s = &l.stages[i];
        s->kernels = fs_current_kernels();
        s->width = r->width;
        s->gates = CELLS[r->cell].first_gate[i + 1] - CELLS[r->cell].first_gate[i];
        s->first_column = CELLS[r->cell].first_gate[i] * r->width;
        s->weights = fs_matrix_from(r->weights, 0, s->first_column);
        if (backward) s->weights = fs_transposed(s->weights);
        s->depth = s->inputs = backward ? s->gates * r->width : r->width;
        s->outputs = backward ? r->width : s->gates * r->width;
        s->units = backward ? FS_PANEL : FS_PANEL / s->gates;
        s->panels = fs_ceil_div(r->width, s->units);
        s->cell = (backward ? s->kernels->cell_backward : s->kernels->cell_forward)[r->cell][i];
    }
    return l;
}

static const stage *stage_of(const loop *l, int64_t phase) { return &l->stages[phase % l->stage_count]; }
static int64_t panel_units(const stage *s, int64_t panel) { return fs_min(s->units, s->width - panel * s->units); }

/* The strip of a panel that holds a column, from that column on. */
static fs_rows panel_strip(const stage *s, int64_t panel, int64_t col) {
    const int64_t width = s->kernels->strip_width, within = col % width;
    return (fs_rows){s->packed + (panel * FS_PANEL + col - within) * s->depth + within, width};
}

/* Step t of an array (N, steps, width), from the given row and column; nothing if there is no array. */
static fs_rows at_step(float *x, int64_t steps, int64_t width, int64_t t, int64_t row, int64_t col) {
    return (fs_rows){x ? x + (row * steps + t) * width + col : NULL, steps * width};
}

/* Rounds the input once per phase, before any of its panels. */
static void round_input(const loop *l, int64_t phase, int64_t first_row, int64_t rows) {
    const stage *s = stage_of(l, phase);
    const fs_rows input = l->input(l, phase);
    if (!l->pairs.data || !input.data) return;
    s->kernels->pair_rows(fs_rows_from(l->pairs, first_row, 0), fs_as_matrix(fs_rows_from(input, first_row, 0)), rows,
                          s->inputs);
}

/* result (rows, cols) = those rows of the phase's input times the panel, or that added to it */
static void multiply_panel(const loop *l, int64_t phase, int64_t panel, int64_t first_row, int64_t rows, int64_t cols,
                           fs_rows result, bool accumulate, fs_fetch_queue *queue) {
    const stage *s = stage_of(l, phase);
    const fs_rows input = l->input(l, phase);
    if (!input.data) {
        fs_clear_rows(result, rows, FS_PANEL);
        return;
    }
    const fs_rows a = fs_rows_from(l->pairs.data ? l->pairs : input, first_row, 0);
    const int64_t width = s->kernels->strip_width, step = BLOCK_FLOATS / width;
    for (int64_t col = 0; col < cols; col += width) {
        for (int64_t first = 0; first < s->depth; first += step) {
            fs_block block = {
                .rows = rows,
                .cols = fs_min(width, cols - col),
                .depth = fs_min(step, s->depth - first),
                .a = fs_as_matrix(fs_rows_from(a, 0, first)),
                .b = fs_rows_from(panel_strip(s, panel, col), first, 0),
                .c = fs_rows_from(result, 0, col),
                .alpha = 1,
                .queue = queue,
            };
            if (first || accumulate) block.addend = block.c;
            if (l->streamed)
                block.upcoming = fs_at(block.b, block.depth, 0), block.upcoming_floats = fs_min(step, s->depth) * width;
            s->kernels->multiply(&block);
        }
    }
}

/* Fills in the fields that forward and backward share. */
static fs_cell_step cell_step(const loop *l, const stage *s, int64_t t, int64_t panel, int64_t first_row, int64_t rows,
                              fs_rows result) {
    const fs_recurrence *r = l->recurrence;
    const int64_t T = r->steps, H = r->width, unit = panel * s->units;
    return (fs_cell_step){
        .rows = rows,
        .units = panel_units(s, panel),
        .gate_stride = H,
        .recurrent = result,
        .gates = at_step(r->gates, T, l->gate_columns, t, first_row, unit),
        .h_before = at_step(r->h_before, T, H, t, first_row, unit),
        .memory = at_step(r->memory, T, H, t, first_row, unit),
        .h = at_step(l->hs, T, H, t, first_row, unit),
    };
}

/* Starts the queue. The rows of a step lie far apart, and the hardware can follow only a few of them. */
static void enqueue_cell(fs_fetch_queue *queue, const loop *l, const fs_cell_step *step) {
    enum { FEWEST_ROWS = 4 * FS_TILE_ROWS };
    fs_empty_queue(queue);
    if (step->rows < FEWEST_ROWS) return;
    const fs_rows states[] = {step->memory, step->h, step->h_after, step->c_after};
    for (int64_t col = 0; col < l->gate_columns; col += step->gate_stride) {
        fs_enqueue(queue, fs_rows_from(step->gates, 0, col), 0, step->rows, step->units);
        if (step->dgates.data) fs_enqueue(queue, fs_rows_from(step->dgates, 0, col), 0, step->rows, step->units);
    }
    for (size_t i = 0; i < sizeof states / sizeof *states; i++)
        if (states[i].data) fs_enqueue(queue, states[i], 0, step->rows, step->units);
}

/* ---- Forward: a panel holds the stage's gates for its units, one gate after another ---- */

static void pack_forward(const void *job, int64_t first, int64_t end) {
    const stage *s = job;
    const int64_t width = s->kernels->strip_width, panel_floats = s->depth * FS_PANEL;
    if (panel_units(s, end - 1) < s->units)
        memset(panel_strip(s, end - 1, 0).data, 0, (size_t)panel_floats * sizeof(float));
    /* One call fills evenly spaced pieces: a gate's columns in every panel, or its several strips in one. */
    const bool narrow = s->units <= width;
    for (int64_t panel = first, count = narrow ? end - first : 1; panel < end; panel += count)
        for (int64_t gate = 0, unit = panel * s->units; gate < s->gates; gate++)
            s->kernels->pack(panel_strip(s, panel, gate * s->units), narrow ? s->units : width,
                             narrow ? panel_floats : s->depth * width,
                             fs_matrix_from(s->weights, 0, gate * s->width + unit), s->depth,
                             fs_min(count * s->units, s->width - unit));
}

/* Returns a stage's input: h, or in the GRU's second stage r h. */
static fs_rows forward_input(const loop *l, int64_t phase) {
    const fs_recurrence *r = l->recurrence;
    const int64_t t = phase / l->stage_count;
    float *input = t == 0 && l->from_zero ? NULL : phase % l->stage_count ? r->memory : r->h_before;
    return at_step(input, r->steps, r->width, t, 0, 0);
}

static fs_cell_step forward_step(const loop *l, const stage *s, int64_t t, int64_t panel, int64_t first_row,
                                 int64_t rows, fs_rows result) {
    const fs_recurrence *r = l->recurrence;
    const int64_t T = r->steps, H = r->width, unit = panel * s->units;
    fs_cell_step step = cell_step(l, s, t, panel, first_row, rows, result);
    if (t + 1 < T) {
        step.h_after = at_step(r->h_before, T, H, t + 1, first_row, unit);
        step.c_after = at_step(r->memory, T, H, t + 1, first_row, unit);
    } else {
        step.h_after = at_step(l->end.h, 1, H, 0, first_row, unit);
        step.c_after = at_step(l->end.c, 1, H, 0, first_row, unit);
    }
    return step;
}

static void phase_forward(const loop *l, int64_t phase, int64_t panel, int64_t first_row, int64_t rows,
                          float *scratch) {
    const stage *s = stage_of(l, phase);
    const int64_t t = phase / l->stage_count;
    const int64_t cols = fs_round_up((s->gates - 1) * s->units + panel_units(s, panel), s->kernels->lanes);
    const fs_rows result = {scratch, FS_PANEL};
    const fs_cell_step step = forward_step(l, s, t, panel, first_row, rows, result);
    fs_fetch_queue queue;
    enqueue_cell(&queue, l, &step);
    multiply_panel(l, phase, panel, first_row, rows, cols, result, false, &queue);
    s->cell(&step);
}

/* ---- Backward: a panel holds its units' columns of the transposed weights ---- */

static void pack_backward(const void *job, int64_t first, int64_t end) {
    const stage *s = job;
    const int64_t width = s->kernels->strip_width;
    s->kernels->pack(panel_strip(s, first, 0), width, s->depth * width, fs_matrix_from(s->weights, 0, first * FS_PANEL),
                     s->depth, fs_min(end * FS_PANEL, s->width) - first * FS_PANEL);
}

/* The first stage brings dh back from step t + 1. */
static fs_rows backward_input(const loop *l, int64_t phase) {
    const stage *s = stage_of(l, phase);
    const int64_t T = l->recurrence->steps, t = T - 1 - phase / l->stage_count;
    return at_step(phase ? l->dgates : NULL, T, l->gate_columns, t + (s == l->stages), 0, s->first_column);
}

/* One extra phase, at t = -1, brings dh into the first state. */
static void phase_backward(const loop *l, int64_t phase, int64_t panel, int64_t first_row, int64_t rows,
                           float *scratch) {
    const fs_recurrence *r = l->recurrence;
    const stage *s = stage_of(l, phase);
    const int64_t T = r->steps, H = r->width, t = T - 1 - phase / l->stage_count, unit = panel * FS_PANEL;
    const bool carries_h = r->cell == FS_CELL_GRU;
    const fs_rows result = t < 0 ? at_step(l->end.h, 1, H, 0, first_row, unit) : (fs_rows){scratch, FS_PANEL};
    if (t < 0) {
        multiply_panel(l, phase, panel, first_row, rows, panel_units(s, panel), result, carries_h, NULL);
        return;
    }
    fs_cell_step step = cell_step(l, s, t, panel, first_row, rows, result);
    step.dgates = at_step(l->dgates, T, l->gate_columns, t, first_row, unit);
    step.carried = at_step(carries_h ? l->end.h : l->end.c, 1, H, 0, first_row, unit);
    fs_fetch_queue queue;
    enqueue_cell(&queue, l, &step);
    multiply_panel(l, phase, panel, first_row, rows, step.units, result, false, &queue);
    s->cell(&step);
}

/* ---- The two ways to divide the work ---- */

static void run_sequences(const void *job, int64_t index, void *scratch) {
    const loop *l = job;
    const int64_t first = fs_part_start(l->recurrence->batch, l->row_parts, index);
    const int64_t rows = fs_part_start(l->recurrence->batch, l->row_parts, index + 1) - first;
    for (int64_t phase = 0; phase < l->phases; phase++) {
        round_input(l, phase, first, rows);
        for (int64_t panel = 0; panel < stage_of(l, phase)->panels; panel++)
            l->advance(l, phase, panel, first, rows, scratch);
    }
}

static void run_panel(const void *job, int64_t index, void *scratch) {
    const loop *l = job;
    const int64_t part = index % l->row_parts, first = fs_part_start(l->recurrence->batch, l->row_parts, part);
    l->advance(l, l->phase, index / l->row_parts, first,
               fs_part_start(l->recurrence->batch, l->row_parts, part + 1) - first, scratch);
}

static int64_t packed_floats(const stage *s) { return s->panels * s->depth * FS_PANEL; }

typedef struct {
    const stage *stage;
    fs_rows pairs; /* (depth, outputs) */
} pairing;

/* The range counts whole lines of the pairs' columns. */
static void pair_columns(const void *job, int64_t first, int64_t end) {
    const pairing *p = job;
    const stage *s = p->stage;
    const int64_t col = first * FS_LINE_FLOATS, cols = fs_min(end * FS_LINE_FLOATS, s->outputs) - col;
    s->kernels->pair_strips(fs_rows_from(p->pairs, 0, col), 0, fs_matrix_from(s->weights, 0, col), s->inputs, cols);
}

/* Returns the weights in pairs, to be freed with fs_free. Their data is NULL if memory ran out. */
static fs_matrix paired_weights(const stage *s) {
    const int64_t row = fs_spread_row(s->outputs);
    const pairing job = {s, {fs_alloc((size_t)(s->depth * row) * sizeof(float)), row}};
    if (job.pairs.data)
        fs_parallel_ranges(pair_columns, &job, fs_ceil_div(s->outputs, FS_LINE_FLOATS), 4.0 * (double)s->inputs);
    return fs_as_matrix(job.pairs);
}

static bool pack_stage(stage *s, fs_range_task pack, const fs_kernels *for_pairs) {
    if (for_pairs) {
        s->kernels = for_pairs, s->depth = fs_paired_depth(s->inputs);
        s->weights = paired_weights(s);
    }
    s->packed = s->weights.data ? fs_alloc((size_t)packed_floats(s) * sizeof(float)) : NULL;
    if (s->packed) fs_parallel_ranges(pack, s, s->panels, 0.5 * (double)(s->depth * FS_PANEL));
    if (for_pairs) fs_free(s->weights.data);
    return s->packed != NULL;
}

static fs_status run_phases(loop *l, int64_t floats) {
    enum { AMPLE_ROWS = 8 * FS_TILE_ROWS };
    const int64_t batch = l->recurrence->batch;
    int64_t weights = 0; /* without the panels' padding, which is not multiplied */
    for (const stage *s = l->stages; s < l->stages + l->stage_count; s++) weights += s->depth * s->outputs;
    const double phase_cycles =
        (double)(weights / l->stage_count / l->stages->kernels->lanes) * (0.5 * (double)batch + 2);
    fs_status status = FS_OK;
    l->streamed = floats * (int64_t)sizeof(float) > fs_cache_bytes() / 2;
    if (!l->streamed || batch >= AMPLE_ROWS * fs_get_threads()) {
        int threads = fs_threads_for(phase_cycles * (double)l->phases);
        if (threads > 2 && threads < batch && batch < 2 * threads) /* some take two sequences anyway */
            threads = (int)fs_ceil_div(batch, 2);
        const int64_t parts = fs_max(fs_ceil_div(batch, MOST_ROWS), fs_fewest_tasks(threads));
        l->row_parts = fs_min(fs_round_up(parts, threads), batch);
        status = fs_parallel(run_sequences, l, l->row_parts, threads, RESULT_BYTES);
    } else {
        int threads = fs_threads_for(phase_cycles);
        for (l->phase = 0; l->phase < l->phases && status == FS_OK; l->phase++) {
            const int64_t panels = stage_of(l, l->phase)->panels;
            l->row_parts = fs_max(fs_ceil_div(batch, MOST_ROWS), fs_min(fs_ceil_div(fs_fewest_tasks(threads), panels),
                                                                        fs_ceil_div(batch, FS_TILE_ROWS)));
            round_input(l, l->phase, 0, batch);
            status = fs_parallel(run_panel, l, panels * l->row_parts, threads, RESULT_BYTES);
        }
    }
    return status;
}

static fs_status run_loop(loop *l, fs_range_task pack) {
    const fs_recurrence *r = l->recurrence;
    const fs_kernels *for_pairs = fs_kernels_for_pairs(r->batch * r->steps, r->width, r->width);
    if (for_pairs) {
        l->pairs.row = fs_spread_row(fs_paired_depth(l->stages->inputs)); /* no later stage has more */
        if (!(l->pairs.data = fs_alloc((size_t)(r->batch * l->pairs.row) * sizeof(float)))) return FS_NO_MEMORY;
    }
    int64_t floats = 0;
    bool packed = true;
    for (stage *s = l->stages; s < l->stages + l->stage_count && packed; s++) {
        packed = pack_stage(s, pack, for_pairs);
        floats += packed_floats(s);
    }
    const fs_status status = packed ? run_phases(l, floats) : FS_NO_MEMORY;
    fs_free(l->pairs.data);
    for (int i = 0; i < l->stage_count; i++) fs_free(l->stages[i].packed);
    return status;
}

/* ---- One step forward, as in decoding: panels that are used once do not repay their packing ---- */

static void finish_rows(const void *job, int64_t first, int64_t end) {
    static float nothing[FS_PANEL]; /* h Wh is already in the gates */
    const loop *l = job;
    const stage *s = stage_of(l, l->phase);
    for (int64_t row = first; row < end; row++)
        for (int64_t panel = 0; panel < s->panels; panel++) {
            const fs_cell_step step = forward_step(l, s, 0, panel, row, 1, (fs_rows){nothing, 0});
            s->cell(&step);
        }
}

static fs_status run_one_step(loop *l) {
    const fs_recurrence *r = l->recurrence;
    for (l->phase = 0; l->phase < l->stage_count; l->phase++) {
        const stage *s = stage_of(l, l->phase);
        const fs_matmul_args matmul = {.rows = r->batch,
                                       .cols = s->gates * r->width,
                                       .depth = r->width,
                                       .a = fs_as_matrix(forward_input(l, l->phase)),
                                       .b = s->weights,
                                       .c = {r->gates + s->first_column, l->gate_columns},
                                       .alpha = 1,
                                       .accumulate = true};
        if (!l->from_zero && fs_matmul(&matmul) != FS_OK) return FS_NO_MEMORY;
        fs_parallel_ranges(finish_rows, l, r->batch, 30.0 * (double)(matmul.cols / s->kernels->lanes));
    }
    return FS_OK;
}

/* ---- The two passes ---- */

/* Copies a state (N, H), or zeros if it is NULL, into step 0 of an array (N, steps, H). */
static void start_from(const fs_recurrence *r, const float *state, float *to, int64_t steps) {
    const size_t bytes = (size_t)r->width * sizeof(float);
    for (int64_t n = 0; n < r->batch && to; n++) {
        if (state) memcpy(to + n * steps * r->width, state + n * r->width, bytes);
        else memset(to + n * steps * r->width, 0, bytes);
    }
}

fs_status fs_recurrence_forward(const fs_recurrence *r, fs_state first, float *hs, fs_state last) {
    if (r->batch == 0 || r->width == 0) return FS_OK;
    const int64_t T = r->steps;
    start_from(r, first.h, T ? r->h_before : last.h, fs_max(T, 1));
    if (r->cell == FS_CELL_LSTM) start_from(r, first.c, T ? r->memory : last.c, fs_max(T, 1));
    if (T == 0) return FS_OK;

    loop l = describe_loop(r, false);
    l.input = forward_input, l.advance = phase_forward;
    l.phases = T * l.stage_count, l.hs = hs, l.end = last, l.from_zero = !first.h;
    return T == 1 ? run_one_step(&l) : run_loop(&l, pack_forward);
}

fs_status fs_recurrence_backward(const fs_recurrence *r, const float *dhs, const float *dc_last, float *dgates,
                                 fs_state dfirst) {
    if (r->batch == 0 || r->width == 0) return FS_OK;
    start_from(r, NULL, dfirst.h, 1);
    start_from(r, dc_last, dfirst.c, 1);
    if (r->steps == 0) return FS_OK;

    loop l = describe_loop(r, true);
    l.input = backward_input, l.advance = phase_backward;
    l.phases = r->steps * l.stage_count + 1, l.hs = (float *)dhs, l.end = dfirst;
    l.dgates = dgates;
    return run_loop(&l, pack_backward);
}
