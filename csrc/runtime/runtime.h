/* What the ops need from the runtime: the dispatch table of kernels and the thread pool. */
#ifndef FS_RUNTIME_H
#define FS_RUNTIME_H

#include "fastseq.h"
#include "kernels/dispatch.h"
#include "runtime/compiler.h"

const fs_kernels *fs_current_kernels(void);

/* The same, but `multiply` takes pairs of bfloat16. NULL unless those are in use. */
const fs_kernels *fs_paired_kernels(void);

/* One core's share of the level 2 cache. It may affect how work is split, but never the order of a sum. */
int64_t fs_cache_bytes(void);

/* Returns how many threads are worth using on a job that would take one thread about `cycles`. */
int fs_threads_for(double cycles);

/* Returns the fewest tasks to split a job into. Two equal halves suit two threads. With more threads, one is often late
 * or slow, and the others need spare tasks to steal. */
FS_INLINE int64_t fs_fewest_tasks(int threads) { return threads > 2 ? 2 * threads : threads; }

/* Runs task(job, index, scratch) for each index below count, on up to `threads` threads, with
 * subnormals flushed. Each thread has its own scratch of scratch_bytes; with none, this cannot
 * fail. A task must give the same bits whichever thread runs it. */
typedef void (*fs_task)(const void *job, int64_t index, void *scratch);
fs_status fs_parallel(fs_task task, const void *job, int64_t count, int threads, size_t scratch_bytes);

/* Runs task(job, first, end) over runs that together cover `count` items of `item_cycles` each. */
typedef void (*fs_range_task)(const void *job, int64_t first, int64_t end);
void fs_parallel_ranges(fs_range_task task, const void *job, int64_t count, double item_cycles);

/* trace.c provides these for the pool. `kind` tells one function's jobs from another's. */
bool fs_is_tracing(void);
void fs_trace_estimate(double cycles);
void fs_trace_job(fs_task task, const void *job, int64_t count, int threads, void *scratch, uintptr_t kind);

void fs_pool_init(void);
void fs_memory_init(void);

#endif
