/* A queue of memory rectangles that are needed after some matmuls, which prefetch a few lines before each tile.
 *
 * Hundreds of prefetches at once hide little latency. Spread out, they hide it behind the arithmetic.
 */
#ifndef FS_KERNELS_FETCH_QUEUE_H
#define FS_KERNELS_FETCH_QUEUE_H

#include "fastseq.h"
#include "simd/control.h"

enum { FS_MOST_QUEUED = 12 };

typedef struct {
    uintptr_t row, row_bytes;
    int64_t rows, lines;
} fs_rectangle;

typedef struct {
    fs_rectangle rectangles[FS_MOST_QUEUED];
    int fetched, count;
} fs_fetch_queue;

FS_INLINE void fs_empty_queue(fs_fetch_queue *queue) { queue->fetched = queue->count = 0; }

/* Queues `rows` rows of x from row `first` on. They may lie outside any buffer, and a full queue drops them. */
FS_INLINE void fs_enqueue(fs_fetch_queue *queue, fs_rows x, int64_t first, int64_t rows, int64_t cols) {
    if (queue->count == FS_MOST_QUEUED || rows <= 0 || cols <= 0) return;
    queue->rectangles[queue->count++] =
        (fs_rectangle){address_of(x.data, first * x.row), bytes_of(x.row), rows, fs_ceil_div(cols, FS_LINE_FLOATS)};
}

/* Prefetches whole rows until at least `lines` cache lines are covered. */
FS_INLINE void fs_fetch_some(fs_fetch_queue *queue, int64_t lines) {
    while (lines > 0 && queue->fetched < queue->count) {
        fs_rectangle *next = &queue->rectangles[queue->fetched];
        for (int64_t j = 0; j < next->lines; j++) prefetch_later(next->row + (uintptr_t)j * FS_LINE_BYTES);
        lines -= next->lines, next->row += next->row_bytes;
        if (--next->rows == 0) queue->fetched++;
    }
}

#endif
