/* A window that slides over images. Each task writes whole rows of its result, so none has to wait. */
#include <math.h>

#include "ops/shared.h"

typedef struct {
    const fs_kernels *kernels;
    const fs_windows *w;
    const float *from;
    float *to;
    int64_t first_position;
} window_job;

/* Where a window lies, and which of its columns are inside the image. */
typedef struct {
    int64_t image, top, left, first_col, end_col;
} position;

static position position_of(const fs_windows *w, int64_t index) {
    position p = {.image = index / w->across.positions / w->down.positions,
                  .top = index / w->across.positions % w->down.positions * w->down.stride - w->down.padding,
                  .left = index % w->across.positions * w->across.stride - w->across.padding};
    p.first_col = fs_min(fs_max(-p.left, 0), w->across.size);
    p.end_col = fs_max(fs_min(w->across.length - p.left, w->across.size), p.first_col);
    return p;
}

static bool has_row(const fs_windows *w, position p, int64_t row) {
    return p.first_col < p.end_col && p.top + row >= 0 && p.top + row < w->down.length;
}

static int64_t pixel_offset(const fs_windows *w, position p, int64_t row, int64_t col) {
    return ((p.image * w->down.length + p.top + row) * w->across.length + p.left + col) * w->channels;
}

static int64_t window_floats(const fs_windows *w) { return w->down.size * w->across.size * w->channels; }

static void unfold_range(const void *context, int64_t first, int64_t end) {
    const window_job *job = context;
    const fs_windows *w = job->w;
    const int64_t run = w->across.size * w->channels;
    float *to = job->to + first * window_floats(w);
    for (int64_t index = first; index < end; index++) {
        const position p = position_of(w, job->first_position + index);
        const int64_t inside = (p.end_col - p.first_col) * w->channels;
        for (int64_t row = 0; row < w->down.size; row++, to += run) {
            if (inside < run || !has_row(w, p, row)) memset(to, 0, (size_t)run * sizeof *to);
            if (has_row(w, p, row))
                memcpy(to + p.first_col * w->channels, job->from + pixel_offset(w, p, row, p.first_col),
                       (size_t)inside * sizeof *to);
        }
    }
}

void fs_unfold(const fs_windows *w, const float *x, int64_t first, int64_t count, float *rows) {
    const window_job job = {NULL, w, x, rows, first};
    fs_parallel_ranges(unfold_range, &job, count, 60 + 0.3 * (double)window_floats(w));
}

/* The lines run over the rows of all the images. */
static void fold_range(const void *context, int64_t first, int64_t end) {
    const window_job *job = context;
    const fs_windows *w = job->w;
    const int64_t line_floats = w->across.length * w->channels;
    for (int64_t line = first; line < end; line++) {
        memset(job->to + line * line_floats, 0, (size_t)line_floats * sizeof(float));
        const int64_t padded_y = line % w->down.length + w->down.padding;
        for (int64_t row = padded_y % w->down.stride; row < w->down.size && row <= padded_y; row += w->down.stride) {
            const int64_t down = (padded_y - row) / w->down.stride;
            if (down >= w->down.positions) continue;
            const int64_t start = (line / w->down.length * w->down.positions + down) * w->across.positions;
            for (int64_t index = start; index < start + w->across.positions; index++) {
                const position p = position_of(w, index);
                if (!has_row(w, p, row)) continue;
                const int64_t within = (row * w->across.size + p.first_col) * w->channels;
                job->kernels->add_scaled(job->to + pixel_offset(w, p, row, p.first_col),
                                         job->from + index * window_floats(w) + within, 1,
                                         (p.end_col - p.first_col) * w->channels);
            }
        }
    }
}

void fs_fold(const fs_windows *w, const float *rows, float *x) {
    const window_job job = {fs_current_kernels(), w, rows, x, 0};
    const double line_cycles = 0.5 * (double)(w->across.positions * window_floats(w)) / (double)w->down.stride;
    fs_parallel_ranges(fold_range, &job, w->batch * w->down.length, line_cycles);
}

static void pool_range(const void *context, int64_t first, int64_t end) {
    const window_job *job = context;
    const fs_windows *w = job->w;
    for (int64_t index = first; index < end; index++) {
        const position p = position_of(w, index);
        float *greatest = job->to + index * w->channels;
        for (int64_t c = 0; c < w->channels; c++) greatest[c] = -INFINITY;
        for (int64_t row = 0; row < w->down.size; row++)
            for (int64_t col = p.first_col; has_row(w, p, row) && col < p.end_col; col++)
                job->kernels->keep_greater(greatest, job->from + pixel_offset(w, p, row, col), w->channels);
    }
}

void fs_max_pool(const fs_windows *w, const float *x, float *out) {
    const window_job job = {fs_current_kernels(), w, x, out, 0};
    fs_parallel_ranges(pool_range, &job, w->batch * w->down.positions * w->across.positions,
                       60 + 0.3 * (double)window_floats(w));
}
