/* The pool and the recycled memory under several callers at once, who also change the thread count
 * and pause for long enough that the workers fall asleep. */
#include "runtime/platform.h"

#include <stdio.h>
#include <stdlib.h>

#include "runtime/runtime.h"

enum { CALLERS = 4, JOBS = 600, MOST_TASKS = 40, MOST_THREADS = 9, SCRATCH_BYTES = 64, NAP_MICROSECONDS = 500 };

typedef struct {
    int64_t stamp;
    int64_t *runs; /* of each task; plain, so that ThreadSanitizer sees any missing order */
} job;

static atomic_count next_caller, faults, tasks_by_workers;
static _Thread_local bool is_caller;
static os_lock lock;
static os_signal done;
static int finished;

static void nap(int64_t microseconds) {
    for (const int64_t end = os_microseconds() + microseconds; os_microseconds() < end;) {
    }
}

static void count_run(const void *context, int64_t index, void *scratch) {
    const job *j = context;
    volatile int64_t *own = scratch;
    *own = j->stamp + index;
    if (index == 1 && j->stamp % 7 == 0) nap(NAP_MICROSECONDS);
    if (*own != j->stamp + index) count_take(&faults);
    if (!is_caller) count_take(&tasks_by_workers);
    j->runs[index]++;
}

static void count_runs(const void *context, int64_t first, int64_t end) {
    while (first < end) ((const job *)context)->runs[first++]++;
}

static OS_THREAD(call, unused) {
    const int64_t caller = count_take(&next_caller);
    (void)unused;
    is_caller = true;
    for (int64_t round = 0; round < JOBS; round++) {
        const int64_t tasks = (round * 7 + caller) % MOST_TASKS;
        const job j = {(caller * JOBS + round) * MOST_TASKS, fs_alloc(sizeof(int64_t) * MOST_TASKS << round % 13)};
        for (int64_t i = 0; i < MOST_TASKS; i++) j.runs[i] = 0;
        fs_set_threads(1 + (int)(round % MOST_THREADS));
        if (fs_parallel(count_run, &j, tasks, fs_get_threads(), SCRATCH_BYTES) != FS_OK) count_take(&faults);
        fs_parallel_ranges(count_runs, &j, tasks, 1e6);
        for (int64_t i = 0; i < MOST_TASKS; i++)
            if (j.runs[i] != (i < tasks ? 2 : 0)) count_take(&faults);
        fs_free(j.runs);
        if (round % 50 == 0) nap(NAP_MICROSECONDS);
    }
    os_acquire(&lock);
    finished++;
    os_release(&lock);
    os_notify(&done);
    return 0;
}

int main(void) {
    fs_init();
    os_lock_init(&lock);
    os_signal_init(&done);
    call(NULL); /* alone first, which leaves the workers a core */
    for (int i = 0; i < CALLERS; i++)
        if (!os_start_thread(call, NULL)) return 1;
    os_acquire(&lock);
    while (finished <= CALLERS) os_wait(&done, &lock);
    os_release(&lock);
    printf("pool: %d faults; the workers ran %d tasks\n", (int)count_load(&faults), (int)count_load(&tasks_by_workers));
    return count_load(&faults) || !count_load(&tasks_by_workers);
}
