/* The thread pool.
 *
 * Each thread of a job has a seat. The caller takes seat 0 and invites a worker to each further seat. Every seat owns a
 * run of the tasks, so that repeated jobs find their data in the same core's cache, and a thread that finishes its run
 * steals tasks from the others. When no task is left, the caller withdraws the invitations that were not accepted, so
 * it never waits for a worker that has not started.
 *
 * Waking a thread takes a system call, so the threads share that work: seat i wakes seats 2i + 1 and 2i + 2.
 */
#include "runtime/platform.h"

#include "runtime/runtime.h"
#include "simd/control.h"

enum {
    /* A worker spins long enough to span the Python code between two kernels, without holding a core that another
     * library's threads want. That code is slower when a large model has emptied the caches, so a worker whose last
     * wait was short spins longer. The caller has nothing else to do, so it spins for longer than an ordinary task
     * takes. */
    WORKER_SPIN_MICROSECONDS = 60,
    HOPEFUL_SPIN_MICROSECONDS = 250,
    CALLER_SPIN_MICROSECONDS = 400,
    PAUSES_PER_CLOCK_READING = 16,
    CYCLES_PER_THREAD = 15000, /* below this, handing work over costs more than it saves */
    RANGES_PER_THREAD = 8,
};

enum { IDLE, INVITED, WORKING };

typedef struct {
    atomic_count asleep;
    os_lock lock;
    os_signal wake;
} sleeper;

typedef struct {
    _Alignas(2 * FS_LINE_BYTES) atomic_count state;
    sleeper worker, caller;
    _Alignas(2 * FS_LINE_BYTES) atomic_count next_task;
    int64_t end_task;
} seat;

static seat seats[FS_MAX_THREADS];
static atomic_count thread_limit = 1;

/* The thread that swaps `taken` to 1 owns the other fields. Other callers run their jobs single-threaded. */
static struct {
    atomic_count taken, callers_core;
    int workers;
    fs_task task;
    const void *job;
    int threads;
    char *scratch;
    size_t scratch_bytes;
} pool;

static void run_tasks(int own) {
    void *scratch = pool.scratch ? pool.scratch + own * pool.scratch_bytes : NULL;
    for (int i = 0; i < pool.threads; i++) {
        seat *from = &seats[(own + i) % pool.threads];
        if (count_load(&from->next_task) >= from->end_task) continue; /* only reading keeps the cache line shared */
        for (int64_t index; (index = count_take(&from->next_task)) < from->end_task;)
            pool.task(pool.job, index, scratch);
    }
}

/* Spins briefly for the seat to reach a state, then sleeps until it is next changed. Sleeping, unlike
 * yielding, lets the scheduler move a preempted thread onto this core, and put this one first on waking. */
static void await_state(seat *s, int64_t state, sleeper *self, int64_t spin_microseconds) {
    const int64_t deadline = os_microseconds() + spin_microseconds;
    do {
        for (int i = 0; i < PAUSES_PER_CLOCK_READING; i++) {
            if (count_load(&s->state) == state) return;
            cpu_pause();
        }
    } while (os_microseconds() < deadline);
    os_acquire(&self->lock);
    count_store(&self->asleep, 1);
    if (count_load(&s->state) != state) os_wait(&self->wake, &self->lock);
    count_store(&self->asleep, 0);
    os_release(&self->lock);
}

/* Call this after storing the state that the other thread is waiting for. */
static void wake(sleeper *other) {
    if (!count_load(&other->asleep)) return;
    /* Passing through the lock ensures that the other thread has reached its wait. */
    os_acquire(&other->lock);
    os_release(&other->lock);
    os_notify(&other->wake);
}

static void join_in(int own) {
    for (int next = 2 * own + 1; next <= 2 * own + 2 && next < pool.threads; next++) wake(&seats[next].worker);
    run_tasks(own);
}

static OS_THREAD(work, argument) {
    seat *s = argument;
    flush_subnormals();
    for (bool hopeful = false;;) {
        const int64_t began = os_microseconds();
        await_state(s, INVITED, &s->worker, hopeful ? HOPEFUL_SPIN_MICROSECONDS : WORKER_SPIN_MICROSECONDS);
        hopeful = os_microseconds() - began < HOPEFUL_SPIN_MICROSECONDS;
        /* When a BLAS thread spins on every other core, the scheduler wakes this one on the caller's core. */
        int core = os_current_core();
        if (core == count_load(&pool.callers_core)) os_leave_core(core);
        if (!count_swap(&s->state, INVITED, WORKING)) continue; /* withdrawn, so wait for the next invitation */
        join_in((int)(s - seats));
        count_store(&s->state, IDLE);
        wake(&s->caller);
    }
    return 0;
}

static void dismiss(seat *s) {
    if (count_swap(&s->state, INVITED, IDLE)) return;
    while (count_load(&s->state) != IDLE) await_state(s, IDLE, &s->caller, CALLER_SPIN_MICROSECONDS);
}

static void init_sleeper(sleeper *s) {
    count_store(&s->asleep, 0);
    os_lock_init(&s->lock);
    os_signal_init(&s->wake);
}

/* Returns how many threads there are, which is fewer than wanted if the system refuses more. */
static int start_workers(int wanted) {
    while (pool.workers + 1 < wanted) {
        seat *s = &seats[pool.workers + 1];
        count_store(&s->state, IDLE);
        init_sleeper(&s->worker);
        init_sleeper(&s->caller);
        if (!os_start_thread(work, s)) return pool.workers + 1;
        pool.workers++;
    }
    return wanted;
}

static void run_on_pool(int64_t count) {
    count_store(&pool.callers_core, os_current_core());
    for (int i = 0; i < pool.threads; i++) {
        count_store(&seats[i].next_task, fs_part_start(count, pool.threads, i));
        seats[i].end_task = fs_part_start(count, pool.threads, i + 1);
    }
    for (int i = pool.threads - 1; i > 0; i--) count_store(&seats[i].state, INVITED); /* each before its waker */
    join_in(0);
    for (int i = 1; i < pool.threads; i++) dismiss(&seats[i]);
}

typedef struct {
    fs_range_task task;
    const void *job;
    int64_t count, ranges;
} range_job;

static void run_range(const void *job, int64_t index, void *scratch) {
    const range_job *r = job;
    (void)scratch;
    r->task(r->job, fs_part_start(r->count, r->ranges, index), fs_part_start(r->count, r->ranges, index + 1));
}

fs_status fs_parallel(fs_task task, const void *job, int64_t count, int threads, size_t scratch_bytes) {
    if (count <= 0) return FS_OK;
    const int wanted = threads;
    threads = (int)fs_min(threads, count);
    scratch_bytes = (size_t)fs_round_up((int64_t)scratch_bytes, 2 * FS_LINE_BYTES);
    char *scratch = NULL;
    if (scratch_bytes && !(scratch = fs_alloc(threads * scratch_bytes))) return FS_NO_MEMORY;

    float_mode callers_mode = flush_subnormals();
    if (fs_is_tracing()) {
        const uintptr_t kind = task == run_range ? (uintptr_t)((const range_job *)job)->task : (uintptr_t)task;
        fs_trace_job(task, job, count, wanted, scratch, kind);
    } else if (threads > 1 && count_swap(&pool.taken, 0, 1)) {
        pool.task = task;
        pool.job = job;
        pool.threads = start_workers(threads);
        pool.scratch = scratch;
        pool.scratch_bytes = scratch_bytes;
        run_on_pool(count);
        count_store(&pool.taken, 0);
    } else {
        for (int64_t index = 0; index < count; index++) task(job, index, scratch);
    }
    set_float_mode(callers_mode);
    fs_free(scratch);
    return FS_OK;
}

void fs_parallel_ranges(fs_range_task task, const void *job, int64_t count, double item_cycles) {
    int threads = fs_threads_for((double)count * item_cycles);
    range_job ranges = {task, job, count, fs_min(count, threads > 1 ? threads * RANGES_PER_THREAD : 1)};
    fs_parallel(run_range, &ranges, ranges.ranges, threads, 0);
}

int fs_threads_for(double cycles) {
    if (fs_is_tracing()) fs_trace_estimate(cycles);
    int limit = fs_get_threads();
    double useful = cycles / CYCLES_PER_THREAD;
    return useful >= limit ? limit : useful >= 1 ? (int)useful : 1;
}

void fs_set_threads(int threads) { count_store(&thread_limit, threads); }
int fs_get_threads(void) { return (int)count_load(&thread_limit); }

/* A forked child has no workers, and no caller in the middle of a job. */
static void forget_workers(void) {
    pool.workers = 0;
    count_store(&pool.taken, 0);
}

void fs_pool_init(void) { os_on_fork(NULL, NULL, forget_workers); }
