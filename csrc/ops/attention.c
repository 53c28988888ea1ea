/* Attention, split by sequences, heads and blocks of queries.
 *
 * A task takes every `shares`-th block of one head, which spreads causal work evenly. In backward
 * all the blocks of a head add into the same dk and dv, so each share has a copy of its own, and the
 * copies are summed in order. The number of shares therefore depends on the shape alone.
 */
#include "ops/shared.h"

enum { FORWARD_TASKS = 256, BACKWARD_TASKS = 16, BLOCKS_PER_BACKWARD_SHARE = 2, MOST_COPIED_FLOATS = 15 << 20 };

typedef struct {
    const fs_kernels *kernels;
    const fs_attention *attention;
    int64_t shares;
    void (*kernel)(const fs_query_block *block, fs_heads out, float *scratch);
    fs_heads out;
    const fs_attention_grads *grads;
    float *copies; /* (shares - 1, N, heads, keys, key_width + value_width) */
} attention_job;

static int64_t head_count(const fs_attention *a) { return a->batch * a->heads * a->sequences; }

/* Enough shares to make `tasks`, as far as an average sequence has blocks to give them. */
static int64_t choose_shares(const fs_attention *a, int64_t tasks, int64_t blocks_per_share) {
    int64_t blocks = fs_ceil_div(a->queries, a->sequences * FS_QUERY_BLOCK);
    return fs_max(fs_min(fs_ceil_div(tasks, head_count(a)), blocks / blocks_per_share), 1);
}

/* All the queries of the task's head and sequence. */
static fs_query_block whole_sequence(const attention_job *job, int64_t task) {
    const fs_attention *a = job->attention;
    const int64_t index = task / job->shares, s = index / a->heads % a->sequences;
    fs_query_block all = {
        .attention = a,
        .batch = index / a->heads / a->sequences,
        .head = index % a->heads,
        .first_query = a->query_offsets[s],
        .queries = a->query_offsets[s + 1] - a->query_offsets[s],
        .first_key = a->key_offsets[s],
        .keys = a->key_offsets[s + 1] - a->key_offsets[s],
    };
    all.diagonal = all.keys - all.queries;
    return all;
}

static fs_query_block block_from(fs_query_block all, int64_t query) {
    all.first_query += query;
    all.diagonal += query;
    all.queries = fs_min(all.queries - query, FS_QUERY_BLOCK);
    return all;
}

/* In so small a problem, prefetching the next block costs more than it saves. */
static bool stays_in_cache(const fs_attention *a) {
    enum { CACHED_FLOATS = 1 << 20 };
    const double rows = (double)(a->batch * a->heads) * (double)(a->queries + a->keys);
    return rows * (double)(a->key_width + a->value_width) <= CACHED_FLOATS;
}

/* The block to prefetch during the one at `query`. A thread takes its tasks in order, so that may be the next task's.
 */
static const fs_query_block *following(const attention_job *job, int64_t task, fs_query_block all, int64_t query,
                                       fs_query_block *next) {
    if (stays_in_cache(job->attention)) return NULL;
    query += job->shares * FS_QUERY_BLOCK;
    if (query >= all.queries) {
        if (++task == head_count(job->attention) * job->shares) return NULL;
        all = whole_sequence(job, task), query = task % job->shares * FS_QUERY_BLOCK;
        if (query >= all.queries) return NULL;
    }
    *next = block_from(all, query);
    return next;
}

static fs_status run(fs_task task, const attention_job *job) {
    const fs_attention *a = job->attention;
    double pairs = (double)(a->batch * a->heads) * (double)fs_max(a->queries, job->kernels->lanes) * (double)a->keys /
                   (double)a->sequences;
    int threads = fs_threads_for(pairs * (double)(a->key_width + a->value_width + 20) / (double)job->kernels->lanes);
    return fs_parallel(task, job, head_count(a) * job->shares, threads,
                       (size_t)fs_attention_scratch_floats(a) * sizeof(float));
}

static void forward_share(const void *context, int64_t task, void *scratch) {
    const attention_job *job = context;
    const fs_query_block all = whole_sequence(job, task);
    for (int64_t query = task % job->shares * FS_QUERY_BLOCK; query < all.queries;
         query += job->shares * FS_QUERY_BLOCK) {
        fs_query_block block = block_from(all, query), next;
        block.next = following(job, task, all, query, &next);
        job->kernel(&block, job->out, scratch);
    }
}

static fs_status run_forward(const fs_attention *a, bool weights, fs_heads out) {
    if (a->queries == 0 || head_count(a) == 0) return FS_OK;
    const fs_kernels *kernels = fs_current_kernels();
    attention_job job = {.kernels = kernels,
                         .attention = a,
                         .shares = choose_shares(a, FORWARD_TASKS, 1),
                         .kernel = weights ? kernels->attention_weights : kernels->attend,
                         .out = out};
    return run(forward_share, &job);
}

fs_status fs_attention_forward(const fs_attention *a, fs_heads out) { return run_forward(a, false, out); }
fs_status fs_attention_weights(const fs_attention *a, fs_heads weights) { return run_forward(a, true, weights); }

/* Where a share adds to dk and dv, from the given key on. Share 0 has the real ones. */
static void key_gradients(const attention_job *job, int64_t share, int64_t batch, int64_t head, int64_t key,
                          fs_rows *dk, fs_rows *dv) {
    const fs_attention *a = job->attention;
    if (share == 0) {
        *dk = fs_head_rows(job->grads->dk, batch, head, key);
        *dv = fs_head_rows(job->grads->dv, batch, head, key);
        return;
    }
    const int64_t row = (((share - 1) * a->batch + batch) * a->heads + head) * a->keys + key;
    *dk = fs_rows_from((fs_rows){job->copies, a->key_width + a->value_width}, row, 0);
    *dv = fs_rows_from(*dk, 0, a->key_width);
}

static void backward_share(const void *context, int64_t task, void *scratch) {
    const attention_job *job = context;
    const fs_query_block all = whole_sequence(job, task);
    const int64_t share = task % job->shares;
    fs_rows dk, dv;
    key_gradients(job, share, all.batch, all.head, all.first_key, &dk, &dv);
    fs_clear_rows(dk, all.keys, job->attention->key_width);
    fs_clear_rows(dv, all.keys, job->attention->value_width);
    for (int64_t query = share * FS_QUERY_BLOCK; query < all.queries; query += job->shares * FS_QUERY_BLOCK) {
        fs_query_block block = block_from(all, query), next;
        block.next = following(job, task, all, query, &next);
        job->kernels->attend_backward(&block, job->grads, dk, dv, scratch);
    }
}

/* Rows count through (N, heads, keys). */
static void merge_shares(const void *context, int64_t first, int64_t end) {
    const attention_job *job = context;
    const fs_attention *a = job->attention;
    for (int64_t row = first; row < end; row++) {
        const int64_t key = row % a->keys, head = row / a->keys % a->heads, batch = row / a->keys / a->heads;
        fs_rows dk, dv, dk_copy, dv_copy;
        key_gradients(job, 0, batch, head, key, &dk, &dv);
        for (int64_t share = 1; share < job->shares; share++) {
            key_gradients(job, share, batch, head, key, &dk_copy, &dv_copy);
            job->kernels->add_scaled(dk.data, dk_copy.data, 1, a->key_width);
            job->kernels->add_scaled(dv.data, dv_copy.data, 1, a->value_width);
        }
    }
}

fs_status fs_attention_backward(const fs_attention *a, const fs_attention_grads *grads) {
    if (a->queries + a->keys == 0 || head_count(a) == 0) return FS_OK;
    const int64_t rows = a->batch * a->heads * a->keys, width = a->key_width + a->value_width;
    attention_job job = {.kernels = fs_current_kernels(),
                         .attention = a,
                         .grads = grads,
                         .shares = fs_min(choose_shares(a, BACKWARD_TASKS, BLOCKS_PER_BACKWARD_SHARE),
                                          1 + fs_max(MOST_COPIED_FLOATS / fs_max(rows * width, 1), 1))};
    if (job.shares == 1) return run(backward_share, &job);

    const int64_t copied = (job.shares - 1) * width;
    if (!(job.copies = fs_alloc((size_t)(rows * copied) * sizeof(float)))) return FS_NO_MEMORY;
    fs_status status = run(backward_share, &job);
    if (status == FS_OK) fs_parallel_ranges(merge_shares, &job, rows, 100 + 0.3 * (double)copied);
    fs_free(job.copies);
    return status;
}
