/* Finds the top-k classes of each row, for the search algorithms. */
#include <float.h>
#include <math.h>

#include "ops/shared.h"

/* The largest values so far, in descending order. In a tie, the value that was offered first stays ahead. */
typedef struct {
    float *values;
    int64_t *ids, count;
} shortlist;

FS_INLINE bool could_enter(shortlist s, int64_t offered, float value) {
    return offered < s.count || value > s.values[s.count - 1];
}

/* `offered` counts the values before this one. */
FS_INLINE void offer(shortlist s, int64_t offered, float value, int64_t id) {
    if (!could_enter(s, offered, value)) return;
    int64_t rank = fs_min(offered, s.count - 1);
    for (; rank > 0 && value > s.values[rank - 1]; rank--)
        s.values[rank] = s.values[rank - 1], s.ids[rank] = s.ids[rank - 1];
    s.values[rank] = value, s.ids[rank] = id;
}

FS_INLINE shortlist list_at(shortlist first, int64_t index) {
    return (shortlist){first.values + index * first.count, first.ids + index * first.count, first.count};
}

/* sum is that of exp(logit - max) over all the classes. */
static void to_log_softmax(shortlist s, float max, float sum) {
    const float log_sum = logf(sum);
    for (int64_t i = 0; i < s.count; i++) s.values[i] = s.values[i] - max - log_sum;
}

/* ---- Top-k of logits that are already in memory ---- */

enum { RUN = 64 }; /* this many logits are skipped at once if their maximum cannot make the list */

typedef struct {
    const fs_kernels *kernels;
    fs_rows logits;
    int64_t classes;
    shortlist lists;
} ranking;

static void rank_rows(const void *job, int64_t first, int64_t end) {
    const ranking *r = job;
    for (int64_t row = first; row < end; row++) {
        const float *x = fs_at(r->logits, row, 0);
        const shortlist list = list_at(r->lists, row);
        for (int64_t start = 0; start < r->classes; start += RUN) {
            const int64_t size = fs_min(RUN, r->classes - start);
            if (!could_enter(list, start, r->kernels->row_max(x + start, size))) continue;
            for (int64_t id = start; id < start + size; id++) offer(list, id, x[id], id);
        }
        const float max = list.values[0];
        to_log_softmax(list, max, r->kernels->sum_exps(x, r->classes, max, NULL, (uintptr_t)x));
    }
}

void fs_likeliest(fs_rows logits, int64_t rows, int64_t classes, int64_t count, float *log_probs, int64_t *ids) {
    const ranking r = {fs_current_kernels(), logits, classes, {log_probs, ids, count}};
    fs_parallel_ranges(rank_rows, &r, rows, 1000 + 15.0 * (double)(classes / r.kernels->lanes));
}

/* ---- Top-k of x W + b, which never leaves the cache ----
 *
 * A tile of logits is (classes, rows), so W is read in place and the softmax never sums across lanes. A task has
 * one block of rows and one part of the classes. Part 0 runs first, and the others start from a copy of its lists:
 * vocabularies begin with their common words, so few later classes enter the lists.
 */

enum { TILE = 10 * FS_COLUMN_RUN, BLOCK_ROWS = 128, MOST_PARTS = 49, SMALLEST_PART = 4 * TILE };
_Static_assert((int)SMALLEST_PART >= (int)FS_MOST_RANKED, "part 0 must fill its lists");

typedef struct {
    const fs_kernels *kernels;
    const fs_output_layer *layer;
    int64_t blocks, parts, first_part;
    shortlist results, later_lists; /* (R) for part 0, and (parts - 1, R) */
    float *maxima, *sums;           /* (parts, R) */
} fused_ranking;

static int64_t part_start(const fused_ranking *f, int64_t part) {
    return fs_part_start(f->layer->classes, f->parts, part);
}

static shortlist part_list(const fused_ranking *f, int64_t part, int64_t row) {
    return part ? list_at(f->later_lists, (part - 1) * f->layer->rows + row) : list_at(f->results, row);
}

/* Offers one column of a tile, whose first class is `first`. */
FS_INLINE void offer_column(shortlist list, fs_rows logits, fs_rows run_maxima, int64_t first, int64_t classes) {
    for (int64_t run = 0, j = 0; j < classes; run++, j += FS_COLUMN_RUN) {
        if (!could_enter(list, first + j, *fs_at(run_maxima, run, 0))) continue;
        for (int64_t k = j; k < fs_min(j + FS_COLUMN_RUN, classes); k++)
            offer(list, first + k, *fs_at(logits, k, 0), first + k);
    }
}

static void rank_part(const void *job, int64_t task, void *scratch) {
    const fused_ranking *f = job;
    const fs_output_layer *l = f->layer;
    const int64_t part = f->first_part + task / f->blocks, first_row = task % f->blocks * BLOCK_ROWS;
    const int64_t rows = fs_min(BLOCK_ROWS, l->rows - first_row), strip = f->kernels->strip_width;
    const fs_rows logits = {scratch, fs_spread_row(rows)}, run_maxima = fs_rows_from(logits, TILE, 0);
    const fs_rows x = {fs_at(run_maxima, TILE / FS_COLUMN_RUN, 0), strip};
    const fs_matrix x_transposed = fs_transposed(fs_as_matrix(fs_rows_from(l->x, first_row, 0)));
    const fs_kernels *for_pairs = fs_kernels_for_pairs(rows, l->classes, l->width);
    const int64_t x_strip = strip * (for_pairs ? fs_paired_depth(l->width) : l->width);
    if (for_pairs) for_pairs->pair_strips(x, x_strip, x_transposed, l->width, rows);
    else f->kernels->pack(x, strip, x_strip, x_transposed, l->width, rows);

    const shortlist lists = part_list(f, part, first_row), seeds = part_list(f, 0, first_row);
    for (int64_t i = 0; part && i < rows * lists.count; i++) lists.values[i] = seeds.values[i], lists.ids[i] = -1;
    float maxima[BLOCK_ROWS], sums[BLOCK_ROWS];
    for (int i = 0; i < BLOCK_ROWS; i++) maxima[i] = -FLT_MAX, sums[i] = 0;

    for (int64_t first = part_start(f, part), end = part_start(f, part + 1); first < end; first += TILE) {
        const fs_block block = {.rows = fs_min(TILE, end - first),
                                .cols = fs_round_up(rows, f->kernels->lanes),
                                .depth = l->width,
                                .a = fs_transposed(fs_matrix_from(l->weights, 0, first)),
                                .b = x,
                                .b_strip = x_strip,
                                .c = logits,
                                .alpha = 1,
                                .cold = true};
        if (for_pairs) for_pairs->multiply_rounding_a(&block, x.data + l->width * BLOCK_ROWS);
        else f->kernels->multiply(&block);
        f->kernels->fold_columns(logits, block.rows, rows, l->bias + first, run_maxima, maxima, sums);
        for (int64_t i = 0; i < rows; i++)
            offer_column(list_at(lists, i), fs_rows_from(logits, 0, i), fs_rows_from(run_maxima, 0, i), first,
                         block.rows);
    }
    for (int64_t i = 0, at = part * l->rows + first_row; i < rows; i++, at++)
        f->maxima[at] = maxima[i], f->sums[at] = sums[i];
}

static void merge_parts(const void *job, int64_t first, int64_t end) {
    const fused_ranking *f = job;
    const int64_t R = f->layer->rows;
    for (int64_t row = first; row < end; row++) {
        const shortlist result = part_list(f, 0, row);
        for (int64_t part = 1; part < f->parts; part++) {
            const shortlist list = part_list(f, part, row);
            for (int64_t i = 0; i < list.count; i++)
                if (list.ids[i] >= 0) offer(result, result.count, list.values[i], list.ids[i]);
        }
        float sum = 0;
        for (int64_t at = row; at < f->parts * R; at += R) sum += f->sums[at] * expf(f->maxima[at] - result.values[0]);
        to_log_softmax(result, result.values[0], sum);
    }
}

static fs_status rank_parts(fused_ranking *f, int64_t first, int64_t end) {
    const fs_output_layer *l = f->layer;
    const double vectors =
        (double)fs_ceil_div(l->rows, f->kernels->lanes) * (double)(part_start(f, end) - part_start(f, first));
    const int64_t rounded_tile = TILE * fs_spread_row(fs_paired_depth(l->width));
    const int64_t floats =
        (TILE + TILE / FS_COLUMN_RUN) * fs_spread_row(BLOCK_ROWS) + l->width * BLOCK_ROWS + rounded_tile;
    f->first_part = first;
    return fs_parallel(rank_part, f, f->blocks * (end - first), fs_threads_for(vectors * (0.5 * (double)l->width + 8)),
                       (size_t)floats * sizeof(float));
}

fs_status fs_likeliest_outputs(const fs_output_layer *l, int64_t count, float *log_probs, int64_t *ids) {
    fused_ranking f = {.kernels = fs_current_kernels(),
                       .layer = l,
                       .blocks = fs_ceil_div(l->rows, BLOCK_ROWS),
                       .parts = fs_max(fs_min(l->classes / SMALLEST_PART, MOST_PARTS), 1),
                       .results = {log_probs, ids, count}};
    const int64_t entries = (f.parts - 1) * l->rows * count, stats = f.parts * l->rows;
    int64_t *memory = fs_alloc((size_t)entries * sizeof(int64_t) + (size_t)(entries + 2 * stats) * sizeof(float));
    if (!memory) return FS_NO_MEMORY;
    f.later_lists = (shortlist){(float *)(memory + entries), memory, count};
    f.maxima = f.later_lists.values + entries, f.sums = f.maxima + stats;

    fs_status status = rank_parts(&f, 0, 1);
    if (status == FS_OK) status = rank_parts(&f, 1, f.parts);
    if (status == FS_OK) fs_parallel_ranges(merge_parts, &f, l->rows, (double)(f.parts * (30 + 2 * count)));
    fs_free(memory);
    return status;
}
