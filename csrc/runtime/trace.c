/* Shows benchmarks and tests how work is split. While a trace is on, every job runs on the calling thread. */
#include "runtime/platform.h"

#include "runtime/runtime.h"

static struct {
    atomic_count is_on;
    double *log;
    int64_t room, used;
    double cycles;
} trace;

void fs_begin_trace(double *log, int64_t room) {
    trace.log = log, trace.room = room, trace.used = 0;
    count_store(&trace.is_on, 1);
}

int64_t fs_end_trace(void) {
    count_store(&trace.is_on, 0);
    return trace.used;
}

bool fs_is_tracing(void) { return count_load(&trace.is_on); }
void fs_trace_estimate(double cycles) { trace.cycles = cycles; }

static void note(double value) {
    if (trace.used < trace.room) trace.log[trace.used] = value;
    trace.used++;
}

void fs_trace_job(fs_task task, const void *job, int64_t count, int threads, void *scratch, uintptr_t kind) {
    note((double)(kind & 0xffffffff)), note(trace.cycles), note(threads), note((double)count);
    for (int64_t index = 0; index < count; index++) {
        const int64_t began = os_nanoseconds();
        task(job, index, scratch);
        note(1e-9 * (double)(os_nanoseconds() - began));
    }
}
