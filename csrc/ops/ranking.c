/* The likeliest few classes of each row, for beam search. */
#include <math.h>

#include "runtime/runtime.h"

enum { RUN = 64 }; /* scores that are passed over together when their maximum cannot make the list */

typedef struct {
    const fs_kernels *kernels;
    fs_rows scores;
    int64_t classes, count;
    float *log_probs;
    int64_t *ids;
} ranking;

/* Keeps best[] falling. Among equals, the lower id comes first. */
static void rank_row(const ranking *r, const float *x, float *best, int64_t *ids) {
    const int64_t last = r->count - 1;
    for (int64_t start = 0; start < r->classes; start += RUN) {
        const int64_t end = fs_min(start + RUN, r->classes);
        if (start > last && r->kernels->row_max(x + start, end - start) <= best[last]) continue;
        for (int64_t id = start; id < end; id++) {
            if (id > last && !(x[id] > best[last])) continue;
            int64_t place = fs_min(id, last);
            for (; place > 0 && x[id] > best[place - 1]; place--)
                best[place] = best[place - 1], ids[place] = ids[place - 1];
            best[place] = x[id], ids[place] = id;
        }
    }
}

static void rank_range(const void *job, int64_t first, int64_t end) {
    const ranking *r = job;
    for (int64_t row = first; row < end; row++) {
        const float *x = fs_at(r->scores, row, 0);
        float *best = r->log_probs + row * r->count;
        rank_row(r, x, best, r->ids + row * r->count);
        const float max = best[0], log_sum = logf(r->kernels->sum_exps(x, r->classes, max, NULL, (uintptr_t)x));
        for (int64_t i = 0; i < r->count; i++) best[i] = best[i] - max - log_sum;
    }
}

void fs_likeliest(fs_rows scores, int64_t rows, int64_t classes, int64_t count, float *log_probs, int64_t *ids) {
    const ranking r = {fs_current_kernels(), scores, classes, count, log_probs, ids};
    fs_parallel_ranges(rank_range, &r, rows, 1000 + 15.0 * (double)(classes / r.kernels->lanes));
}
