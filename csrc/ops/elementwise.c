/* The elementwise functions, split by elements, so that one long row is parallelised as well as many short ones. */
#include "runtime/runtime.h"

typedef struct {
    const fs_function_kernels *function;
    const fs_elementwise *problem;
    bool backward;
    fs_rows out; /* in backward, its gradient */
    fs_rows dx, dfactors;
} elementwise_job;

const char *fs_function_name(int index) { return fs_current_kernels()->functions[index].name; }

/* The elements run over (rows, cols). */
static void run_range(const void *context, int64_t first, int64_t end) {
    const elementwise_job *job = context;
    const fs_elementwise *p = job->problem;
    for (int64_t row = first / p->cols, col = first % p->cols; first < end; row++, col = 0) {
        const int64_t count = fs_min(p->cols - col, end - first);
        const float *x = fs_at(p->x, row, col), *factors = p->factors.data ? fs_at(p->factors, row, col) : NULL;
        float *out = fs_at(job->out, row, col);
        if (job->backward)
            job->function->backward(x, factors, count, out, fs_at(job->dx, row, col),
                                    factors ? fs_at(job->dfactors, row, col) : NULL);
        else job->function->forward(x, factors, count, out);
        first += count;
    }
}

static void run(elementwise_job job) {
    const fs_kernels *kernels = fs_current_kernels();
    const int64_t count = job.problem->rows * job.problem->cols;
    job.function = &kernels->functions[job.problem->function];
    if (count) fs_parallel_ranges(run_range, &job, count, 25.0 / (double)kernels->lanes);
}

void fs_activate(const fs_elementwise *problem, fs_rows out) { run((elementwise_job){.problem = problem, .out = out}); }

void fs_activate_backward(const fs_elementwise *problem, fs_rows dout, fs_rows dx, fs_rows dfactors) {
    run((elementwise_job){.problem = problem, .backward = true, .out = dout, .dx = dx, .dfactors = dfactors});
}
