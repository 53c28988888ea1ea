/* Attention, split by sequences, heads and blocks of queries.
 *
 * A task takes every `shares`-th block of one group of heads, which spreads causal work evenly. In forward a group is
 * one head. In backward it is all the query heads of one key head, since their blocks add into the same dk and dv. Each
 * share has its own dk, dv and sums for the distance bias, and the shares are added up in order. To keep that order
 * fixed, the number of shares depends only on the shape.
 */
#include "ops/shared.h"

enum { FORWARD_TASKS = 256, BACKWARD_TASKS = 16, BLOCKS_PER_BACKWARD_SHARE = 2, MOST_COPIED_FLOATS = 15 << 20 };

typedef struct {
    const fs_kernels *kernels, *paired_kernels;
    fs_rounded_multiply multiply_rounded;
    const fs_attention *attention;
    int64_t groups, members; /* the heads are split into `groups` groups of `members` heads */
    int64_t heads_per_key;   /* heads / key_heads */
    int64_t shares;
    void (*kernel)(const fs_query_block *block, fs_heads out, float *scratch);
    fs_heads out;
    const fs_attention_grads *grads;
    fs_rows paired_keys;   /* (N key_heads keys, pairs of key_width), or data NULL; see round_keys_and_values */
    fs_rows paired_values; /* (N key_heads value_width, pairs of keys) */
    float *copies;      /* (shares - 1, N, key_heads, keys, key_width + value_width) */
    float *by_distance; /* (shares, N, heads, queries + keys), in which each sequence has its own range; or NULL */
} attention_job;

static int64_t group_count(const attention_job *job) {
    return job->attention->batch * job->groups * job->attention->sequences;
}

/* Returns enough shares to make `tasks` tasks, as far as an average sequence has blocks for them. */
static int64_t choose_shares(const attention_job *job, int64_t tasks, int64_t blocks_per_share) {
    const fs_attention *a = job->attention;
    int64_t blocks = job->members * fs_ceil_div(a->queries, a->sequences * FS_QUERY_BLOCK);
    return fs_max(fs_min(fs_ceil_div(tasks, group_count(job)), blocks / blocks_per_share), 1);
}

/* Finds a sequence's rounded keys and values. pair_rows writes whole vectors, so the sequences lie apart. */
static void find_paired(const attention_job *job, int64_t sequence, fs_query_block *b) {
    const fs_attention *a = job->attention;
    const int64_t head = b->batch * a->key_heads + b->key_head;
    const int64_t first_word = (b->first_key / (2 * FS_LINE_FLOATS) + 2 * sequence) * FS_LINE_FLOATS;
    b->paired_keys = fs_rows_from(job->paired_keys, head * a->keys + b->first_key, 0);
    b->paired_values = fs_rows_from(job->paired_values, head * a->value_width, first_word);
}

/* All the queries of the task's sequence, in the first head of its group. */
static fs_query_block whole_sequence(const attention_job *job, int64_t task) {
    const fs_attention *a = job->attention;
    const int64_t index = task / job->shares, s = index / job->groups % a->sequences;
    fs_query_block all = {
        .attention = a,
        .batch = index / job->groups / a->sequences,
        .head = index % job->groups * job->members,
        .first_query = a->query_offsets[s],
        .queries = a->query_offsets[s + 1] - a->query_offsets[s],
        .first_key = a->key_offsets[s],
        .keys = a->key_offsets[s + 1] - a->key_offsets[s],
        .multiply_rounded = job->multiply_rounded,
    };
    all.key_head = all.head / job->heads_per_key;
    all.diagonal = all.keys - all.queries;
    if (job->paired_keys.data) find_paired(job, s, &all);
    return all;
}

/* A group's blocks run over (runs of FS_QUERY_BLOCK queries, members). */
static int64_t block_count(const attention_job *job, const fs_query_block *all) {
    return fs_ceil_div(all->queries, FS_QUERY_BLOCK) * job->members;
}

static fs_query_block block_from(const attention_job *job, fs_query_block all, int64_t index) {
    const int64_t query = index / job->members * FS_QUERY_BLOCK;
    all.head += index % job->members;
    all.first_query += query;
    all.diagonal += query;
    all.queries = fs_min(all.queries - query, FS_QUERY_BLOCK);
    return all;
}

/* In a problem this small, prefetching the next block costs more than it saves. */
static bool stays_in_cache(const fs_attention *a) {
    enum { CACHED_FLOATS = 1 << 20 };
    const double rows = (double)(a->batch * a->heads) * (double)(a->queries + a->keys);
    return rows * (double)(a->key_width + a->value_width) <= CACHED_FLOATS;
}

/* The block to prefetch during block `index`. A thread takes its tasks in order, so that may be the next task's. */
static const fs_query_block *following(const attention_job *job, int64_t task, fs_query_block all, int64_t index,
                                       fs_query_block *next) {
    if (stays_in_cache(job->attention)) return NULL;
    index += job->shares;
    if (index >= block_count(job, &all)) {
        if (++task == group_count(job) * job->shares) return NULL;
        all = whole_sequence(job, task), index = task % job->shares;
        if (index >= block_count(job, &all)) return NULL;
    }
    *next = block_from(job, all, index);
    return next;
}

static fs_status run(fs_task task, const attention_job *job) {
    const fs_attention *a = job->attention;
    double keys = (double)a->keys / (double)a->sequences; /* for each query */
    if (a->window && keys > (double)(2 * a->window + FS_QUERY_BLOCK)) keys = (double)(2 * a->window + FS_QUERY_BLOCK);
    const double pairs = (double)(a->batch * a->heads) * (double)fs_max(a->queries, job->kernels->lanes) * keys;
    int threads = fs_threads_for(pairs * (double)(a->key_width + a->value_width + 20) / (double)job->kernels->lanes);
    const int64_t floats =
        fs_attention_scratch_floats(a) + (job->multiply_rounded ? fs_attention_rounding_floats(a) : 0);
    return fs_parallel(task, job, group_count(job) * job->shares, threads, (size_t)floats * sizeof(float));
}

static void forward_share(const void *context, int64_t task, void *scratch) {
    const attention_job *job = context;
    const fs_query_block all = whole_sequence(job, task);
    for (int64_t index = task % job->shares; index < block_count(job, &all); index += job->shares) {
        fs_query_block block = block_from(job, all, index), next;
        block.rounding_scratch = (float *)scratch + fs_attention_scratch_floats(job->attention);
        block.next = following(job, task, all, index, &next);
        job->kernel(&block, job->out, scratch);
    }
}

/* The tasks run over (N, key_heads, sequences). */
static void round_head(const void *context, int64_t task, void *scratch) {
    (void)scratch;
    const attention_job *job = context;
    const fs_attention *a = job->attention;
    const int64_t s = task % a->sequences, head = task / a->sequences;
    fs_query_block b = {.batch = head / a->key_heads, .key_head = head % a->key_heads, .first_key = a->key_offsets[s]};
    find_paired(job, s, &b);
    const int64_t keys = a->key_offsets[s + 1] - b.first_key;
    const fs_matrix k = fs_as_matrix(fs_head_rows(a->k, b.batch, b.key_head, b.first_key));
    const fs_matrix v = fs_as_matrix(fs_head_rows(a->v, b.batch, b.key_head, b.first_key));
    job->paired_kernels->pair_rows(b.paired_keys, k, keys, a->key_width);
    job->paired_kernels->pair_rows(b.paired_values, fs_transposed(v), a->value_width, keys);
}

/* In mixed precision, each block of queries would round every key and value that it reads. If many blocks read them,
 * it pays to round them once, before. The bits are the same. */
static fs_status round_keys_and_values(attention_job *job) {
    enum { FEWEST_BLOCKS = 4 };
    const fs_attention *a = job->attention;
    int64_t readers = a->queries / a->sequences; /* of a key, in each query head */
    if (a->window) readers = fs_min(readers, (a->causal ? 1 : 2) * a->window + FS_QUERY_BLOCK);
    if (!job->paired_kernels || fs_min(a->key_width, a->value_width) < FS_SHORTEST_ROUNDED_BLOCK) return FS_OK;
    if (readers < FS_QUERY_BLOCK || readers * job->heads_per_key < FEWEST_BLOCKS * FS_QUERY_BLOCK) return FS_OK;

    const int64_t heads = a->batch * a->key_heads;
    const int64_t key_words = fs_round_up(fs_paired_depth(a->key_width), FS_LINE_FLOATS);
    const int64_t value_words = fs_spread_row(fs_paired_depth(a->keys) + 2 * a->sequences * FS_LINE_FLOATS);
    float *words = fs_alloc((size_t)(heads * (a->keys * key_words + a->value_width * value_words)) * sizeof(float));
    if (!words) return FS_NO_MEMORY;
    job->paired_keys = (fs_rows){words, key_words};
    job->paired_values = (fs_rows){words + heads * a->keys * key_words, value_words};
    const int threads = fs_threads_for((double)(heads * a->keys * (a->key_width + a->value_width)) / 4);
    return fs_parallel(round_head, job, heads * a->sequences, threads, 0);
}

static fs_status run_forward(const fs_attention *a, bool weights, fs_heads out) {
    if (a->queries == 0 || a->batch * a->heads * a->sequences == 0) return FS_OK;
    const fs_kernels *kernels = fs_current_kernels();
    const fs_kernels *paired_kernels = fs_paired_kernels();
    attention_job job = {.kernels = kernels,
                         .paired_kernels = paired_kernels,
                         .multiply_rounded = paired_kernels ? paired_kernels->multiply_rounded : NULL,
                         .attention = a,
                         .groups = a->heads,
                         .members = 1,
                         .heads_per_key = a->heads / a->key_heads,
                         .kernel = weights ? kernels->attention_weights : kernels->attend,
                         .out = out};
    job.shares = choose_shares(&job, FORWARD_TASKS, 1);
    fs_status status = weights ? FS_OK : round_keys_and_values(&job);
    if (status == FS_OK) status = run(forward_share, &job);
    if (job.paired_keys.data) fs_free(job.paired_keys.data);
    return status;
}

fs_status fs_attention_forward(const fs_attention *a, fs_heads out) { return run_forward(a, false, out); }
fs_status fs_attention_weights(const fs_attention *a, fs_heads weights) { return run_forward(a, true, weights); }

/* Finds where a share adds to dk and dv, starting at the given key of a key head. Share 0 uses the real arrays. */
static void key_gradients(const attention_job *job, int64_t share, int64_t batch, int64_t head, int64_t key,
                          fs_rows *dk, fs_rows *dv) {
    const fs_attention *a = job->attention;
    if (share == 0) {
        *dk = fs_head_rows(job->grads->dk, batch, head, key);
        *dv = fs_head_rows(job->grads->dv, batch, head, key);
        return;
    }
    const int64_t row = (((share - 1) * a->batch + batch) * a->key_heads + head) * a->keys + key;
    *dk = fs_rows_from((fs_rows){job->copies, a->key_width + a->value_width}, row, 0);
    *dv = fs_rows_from(*dk, 0, a->key_width);
}

/* Finds where a share sums the distance bias's gradient, for the sequence that starts at this query and key. */
static float *distance_sums(const attention_job *job, int64_t share, int64_t batch, int64_t head, int64_t query,
                            int64_t key) {
    const fs_attention *a = job->attention;
    if (!job->by_distance) return NULL;
    return job->by_distance + ((share * a->batch + batch) * a->heads + head) * (a->queries + a->keys) + query + key;
}

static void backward_share(const void *context, int64_t task, void *scratch) {
    const attention_job *job = context;
    const fs_query_block all = whole_sequence(job, task);
    const int64_t share = task % job->shares;
    fs_rows dk, dv;
    key_gradients(job, share, all.batch, all.key_head, all.first_key, &dk, &dv);
    fs_clear_rows(dk, all.keys, job->attention->key_width);
    fs_clear_rows(dv, all.keys, job->attention->value_width);
    for (int64_t index = share; index < block_count(job, &all); index += job->shares) {
        fs_query_block block = block_from(job, all, index), next;
        block.rounding_scratch = (float *)scratch + fs_attention_scratch_floats(job->attention);
        block.next = following(job, task, all, index, &next);
        float *by_distance = distance_sums(job, share, all.batch, block.head, all.first_query, all.first_key);
        job->kernels->attend_backward(&block, job->grads, dk, dv, by_distance, scratch);
    }
}

/* The rows run over (N, key_heads, keys). */
static void merge_shares(const void *context, int64_t first, int64_t end) {
    const attention_job *job = context;
    const fs_attention *a = job->attention;
    for (int64_t row = first; row < end; row++) {
        const int64_t key = row % a->keys, head = row / a->keys % a->key_heads, batch = row / a->keys / a->key_heads;
        fs_rows dk, dv, dk_copy, dv_copy;
        key_gradients(job, 0, batch, head, key, &dk, &dv);
        for (int64_t share = 1; share < job->shares; share++) {
            key_gradients(job, share, batch, head, key, &dk_copy, &dv_copy);
            job->kernels->add_scaled(dk.data, dk_copy.data, 1, a->key_width);
            job->kernels->add_scaled(dv.data, dv_copy.data, 1, a->value_width);
        }
    }
}

static void merge_distances(const void *context, int64_t first_head, int64_t end_head) {
    const attention_job *job = context;
    const fs_attention *a = job->attention;
    for (int64_t head = first_head; head < end_head; head++) {
        for (int64_t s = 0; s < a->sequences; s++) {
            const int64_t query = a->query_offsets[s], queries = a->query_offsets[s + 1] - query;
            const int64_t key = a->key_offsets[s], keys = a->key_offsets[s + 1] - key;
            if (queries == 0 || keys == 0) continue;
            float *sums = fs_at(job->grads->ddistance_bias, head, a->distance_bias.reach - keys); /* delta 1 - keys */
            for (int64_t share = 0; share < job->shares; share++)
                for (int64_t batch = 0; batch < a->batch; batch++)
                    job->kernels->add_scaled(sums, distance_sums(job, share, batch, head, query, key), 1,
                                             queries + keys - 1);
        }
    }
}

fs_status fs_attention_backward(const fs_attention *a, const fs_attention_grads *grads) {
    if (a->queries + a->keys == 0 || a->batch * a->heads * a->sequences == 0) return FS_OK;
    const int64_t rows = a->batch * a->key_heads * a->keys, width = a->key_width + a->value_width;
    attention_job job = {.kernels = fs_current_kernels(),
                         .multiply_rounded = fs_rounded_multiply_in_use(),
                         .attention = a,
                         .groups = a->key_heads,
                         .grads = grads};
    job.members = job.heads_per_key = a->heads / a->key_heads;
    job.shares = fs_min(choose_shares(&job, BACKWARD_TASKS, BLOCKS_PER_BACKWARD_SHARE),
                        1 + fs_max(MOST_COPIED_FLOATS / fs_max(rows * width, 1), 1));
    if (job.shares == 1 && !grads->ddistance_bias.data) return run(backward_share, &job);

    const int64_t copied = (job.shares - 1) * width;
    const int64_t sums_per_head = grads->ddistance_bias.data ? job.shares * a->batch * (a->queries + a->keys) : 0;
    if (!(job.copies = fs_alloc((size_t)(rows * copied + a->heads * sums_per_head) * sizeof(float))))
        return FS_NO_MEMORY;
    if (sums_per_head)
        job.by_distance = memset(job.copies + rows * copied, 0, (size_t)(a->heads * sums_per_head) * sizeof(float));
    fs_status status = run(backward_share, &job);
    if (status == FS_OK && copied) fs_parallel_ranges(merge_shares, &job, rows, 100 + 0.3 * (double)copied);
    if (status == FS_OK && sums_per_head) fs_parallel_ranges(merge_distances, &job, a->heads, (double)sums_per_head);
    fs_free(job.copies);
    return status;
}
