/* Softmax cross-entropy, split by rows.
 *
 * With smoothing s, the target is 1 - s on the label plus s / V on every class:
 *   loss = log(sum) + (1 - s) (max - x[label]) + s mean(max - x),   gradient = softmax - target
 */
#include <math.h>
#include <string.h>

#include "runtime/runtime.h"
#include "simd/control.h"

typedef struct {
    const fs_kernels *kernels;
    const fs_loss *loss;
    double *losses;
    fs_rows gradient;
    float weight;
} loss_job;

static void run(fs_range_task task, loss_job job) {
    job.kernels = fs_current_kernels();
    fs_parallel_ranges(task, &job, job.loss->rows, 100 + 12.0 * (double)job.loss->classes / (double)job.kernels->lanes);
}

/* Returns the row's loss. exps receives exp(x - max), and may be the row itself or NULL. */
static double row_loss(const loss_job *job, int64_t row, float *exps, fs_softmax_stats *stats) {
    const fs_loss *loss = job->loss;
    const float *x = fs_at(loss->logits, row, 0);
    const double label_logit = x[loss->labels[row]], s = loss->smoothing;
    const float max = job->kernels->row_max(x, loss->classes);
    /* Without smoothing the mean is never formed: a logit of -inf would make it infinite. */
    const double spread = s ? job->kernels->sum_below(x, loss->classes, max) : 0;
    *stats =
        (fs_softmax_stats){max, job->kernels->sum_exps(x, loss->classes, max, exps, address_of(x, loss->logits.row))};
    return log(stats->sum) + (1 - s) * (max - label_logit) + s * spread / (double)loss->classes;
}

static float uniform_target(const loss_job *job) {
    return job->weight * job->loss->smoothing / (float)job->loss->classes;
}
static float label_target(const loss_job *job) { return job->weight * (1 - job->loss->smoothing); }

static void forward_range(const void *context, int64_t first, int64_t end) {
    const loss_job *job = context;
    for (int64_t row = first; row < end; row++)
        job->losses[row] = job->loss->labels[row] < 0 ? 0 : row_loss(job, row, NULL, &job->loss->stats[row]);
}

static void backward_range(const void *context, int64_t first, int64_t end) {
    const loss_job *job = context;
    const fs_loss *loss = job->loss;
    for (int64_t row = first; row < end; row++) {
        float *gradient = fs_at(job->gradient, row, 0);
        if (loss->labels[row] < 0) {
            memset(gradient, 0, (size_t)loss->classes * sizeof(float));
            continue;
        }
        job->kernels->softmax_gradient(gradient, fs_at(loss->logits, row, 0), loss->classes, loss->stats[row].max,
                                       job->weight / loss->stats[row].sum, -uniform_target(job));
        gradient[loss->labels[row]] -= label_target(job);
    }
}

static void in_place_range(const void *context, int64_t first, int64_t end) {
    const loss_job *job = context;
    const fs_loss *loss = job->loss;
    for (int64_t row = first; row < end; row++) {
        float *x = fs_at(loss->logits, row, 0);
        if (loss->labels[row] < 0) {
            job->losses[row] = 0;
            memset(x, 0, (size_t)loss->classes * sizeof(float));
            continue;
        }
        fs_softmax_stats stats;
        job->losses[row] = row_loss(job, row, x, &stats);
        job->kernels->scale_and_shift(x, x, job->weight / stats.sum, -uniform_target(job), loss->classes);
        x[loss->labels[row]] -= label_target(job);
    }
}

void fs_loss_forward(const fs_loss *loss, double *losses) {
    run(forward_range, (loss_job){.loss = loss, .losses = losses});
}

void fs_loss_backward(const fs_loss *loss, float weight, fs_rows gradient) {
    run(backward_range, (loss_job){.loss = loss, .gradient = gradient, .weight = weight});
}

void fs_loss_in_place(const fs_loss *loss, double *losses) {
    run(in_place_range, (loss_job){.loss = loss, .losses = losses, .weight = 1});
}
