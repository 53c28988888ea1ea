/* Embedding gather and scatter-add. */
#include <string.h>

#include "runtime/runtime.h"

typedef struct {
    const fs_kernels *kernels;
    fs_rows table, values;
    const int64_t *ids;
    int64_t count, width;
} lookup;

static void gather_range(const void *job, int64_t first, int64_t end) {
    const lookup *l = job;
    for (int64_t i = first; i < end; i++)
        memcpy(fs_at(l->values, i, 0), fs_at(l->table, l->ids[i], 0), (size_t)l->width * sizeof(float));
}

void fs_gather(fs_rows table, const int64_t *ids, int64_t count, int64_t width, fs_rows out) {
    lookup l = {fs_current_kernels(), table, out, ids, count, width};
    fs_parallel_ranges(gather_range, &l, count, 20 + 0.5 * (double)width);
}

/* A task owns rows of the table and scans all the ids for them, so no two threads add to one row. */
static void scatter_range(const void *job, int64_t first, int64_t end) {
    const lookup *l = job;
    if (l->table.row == l->width)
        memset(fs_at(l->table, first, 0), 0, (size_t)((end - first) * l->width) * sizeof(float));
    else
        for (int64_t row = first; row < end; row++)
            memset(fs_at(l->table, row, 0), 0, (size_t)l->width * sizeof(float));
    for (int64_t i = 0; i < l->count; i++)
        if (l->ids[i] >= first && l->ids[i] < end)
            l->kernels->add_scaled(fs_at(l->table, l->ids[i], 0), fs_at(l->values, i, 0), 1, l->width);
}

void fs_scatter(fs_rows values, const int64_t *ids, int64_t count, int64_t width, fs_rows table, int64_t table_rows) {
    lookup l = {fs_current_kernels(), table, values, ids, count, width};
    double uses_per_row = (double)count / (double)fs_max(table_rows, 1);
    fs_parallel_ranges(scatter_range, &l, table_rows, (double)width * (0.2 + 0.5 * uses_per_row));
}
