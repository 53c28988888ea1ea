/* Attention for one block of queries, a tile of keys at a time, so that memory is linear in length.
 *
 * Forward keeps a running maximum and sum for each query, and saves them. Backward needs the weights,
 * and the weighted mean of their gradients. If the keys are a single tile, forward saves its weights and
 * the mean follows from them. Otherwise backward recomputes each tile's weights, and takes the mean as dout . out. For
 * that, forward saves its own copy of the output, since the caller may modify the original.
 */

typedef struct {
    fs_rows scores, dscores;   /* (FS_KEY_TILE, queries) */
    fs_rows q_lanes, dq_lanes; /* (key_width, queries) */
    fs_rows out_lanes;         /* (value_width, queries); in backward, of dout */
    fs_rows q, dout;           /* (queries, width), padded */
    fs_rows k, v;              /* (FS_KEY_TILE, width), padded */
    float max[FS_QUERY_BLOCK], inverse_sum[FS_QUERY_BLOCK];
    uint32_t seed_low[FS_QUERY_BLOCK], seed_high[FS_QUERY_BLOCK];
} workspace;

FS_INLINE fs_rows carve(float **scratch, int64_t rows, int64_t row_length) {
    fs_rows piece = {*scratch, row_length};
    *scratch += rows * row_length;
    return piece;
}

/* Lays out fs_attention_scratch_floats, and generates the queries' dropout seeds. */
static void open_workspace(workspace *w, const fs_query_block *b, float *scratch) {
    const fs_attention *a = b->attention;
    const int64_t lanes = fs_round_up(b->queries, FS_LINE_FLOATS);
    w->scores = carve(&scratch, fs_min(b->keys, FS_KEY_TILE), lanes);
    w->q_lanes = carve(&scratch, a->key_width, lanes);
    w->out_lanes = carve(&scratch, a->value_width, lanes);
    w->dscores = carve(&scratch, fs_min(b->keys, FS_KEY_TILE), lanes);
    w->dq_lanes = carve(&scratch, a->key_width, lanes);
    w->q = carve(&scratch, b->queries, fs_spread_row(a->key_width));
    w->dout = carve(&scratch, b->queries, fs_spread_row(a->value_width));
    w->k = carve(&scratch, fs_min(b->keys, FS_KEY_TILE), fs_spread_row(a->key_width));
    w->v = carve(&scratch, fs_min(b->keys, FS_KEY_TILE), fs_spread_row(a->value_width));

    if (!a->dropout.threshold) return;
    int64_t first_row = (b->batch * a->heads + b->head) * a->queries + b->first_query;
    for (int64_t i = 0; i < lanes; i++) {
        uint64_t seed = row_seed(a->dropout.key, first_row + i);
        w->seed_low[i] = (uint32_t)seed;
        w->seed_high[i] = (uint32_t)(seed >> 32);
    }
}

/* This block's part of attention->saved, (saved_width, queries), has these rows. */
enum { SAVED_MAX, SAVED_INVERSE_SUM, SAVED_REST = FS_ATTENTION_STATS };

FS_INLINE fs_rows saved_rows(const fs_query_block *b, int64_t first) {
    const fs_attention *a = b->attention;
    int64_t first_row = (b->batch * a->heads + b->head) * a->queries + b->first_query;
    return fs_rows_from((fs_rows){a->saved + first_row * a->saved_width, b->queries}, first, 0);
}

/* Returns whether the remaining saved rows hold the tile's exp(score - max), rather than the output. */
FS_INLINE bool saves_weights(const fs_query_block *b) {
    return b->keys <= fs_min(FS_KEY_TILE, b->attention->saved_width - SAVED_REST);
}

FS_INLINE int64_t saved_rest_rows(const fs_query_block *b) {
    return saves_weights(b) ? b->keys : b->attention->value_width;
}

/* A whole vector may spill into the next row, which is written later: masked stores are slow on AMD. */
static void save_rest(const fs_query_block *b, fs_rows x, int64_t rows) {
    const fs_rows saved = saved_rows(b, SAVED_REST);
    for (int64_t j = 0; j < rows; j++)
        for (int64_t i = 0; i < saved.row; i += LANES)
            v_put(fs_at(saved, j, i), v_load(fs_at(x, j, i)), (rows - j) * saved.row - i);
}

FS_INLINE void load_queries(const workspace *w, const fs_query_block *b) {
    transpose(w->q_lanes, query_rows(b, b->attention->q), b->queries, b->attention->key_width, true);
}

/* In a wide projection, a head's rows lie far apart and map to a few cache sets, where they evict each other. So a tile
 * that many queries will read is first copied into contiguous memory. */
FS_INLINE fs_rows close_together(const fs_query_block *b, const key_tile *t, fs_heads x, int64_t width, fs_rows copy) {
    enum { FEWEST_KEYS = 33, FEWEST_QUERIES = 32 };
    const fs_rows rows = key_rows(b, t, x);
    if (rows.row <= copy.row || t->keys < FEWEST_KEYS || b->queries < FEWEST_QUERIES) return rows;
    pack_plain(copy, fs_as_matrix(rows), t->keys, width);
    return copy;
}

/* Queues the next block's first keys for prefetching, unless this block has the same keys. */
FS_INLINE void enqueue_next_keys(fs_fetch_queue *queue, const fs_query_block *b, fs_heads x, int64_t width) {
    const fs_query_block *n = b->next;
    if (b->paired_keys.data) return;
    if (n->batch == b->batch && n->key_head == b->key_head && n->first_key == b->first_key) return;
    fs_enqueue(queue, fs_head_rows(x, n->batch, n->key_head, n->first_key), 0, fs_min(n->keys, FS_KEY_TILE), width);
}

static void drop_tile(const fs_query_block *b, const key_tile *t, const workspace *w, fs_rows x) {
    const fs_dropout dropout = b->attention->dropout;
    if (!dropout.threshold) return;
    for (int64_t i = 0; i < b->queries; i += LANES) {
        uvec low = u_load(w->seed_low + i), high = u_load(w->seed_high + i);
        for (int64_t j = 0; j < t->keys; j++)
            v_store(fs_at(x, j, i),
                    drop(&dropout, v_load(fs_at(x, j, i)), low, high, u_set((uint32_t)(t->first_key + j))));
    }
}

/* Turns the scores of LANES queries into exp(score - max), and updates their running maximum, sum and output. */
FS_INLINE void fold_scores(fs_rows scores, int64_t keys, float *max, float *sum, fs_rows out, int64_t out_rows) {
    const vec old_max = v_load(max);
    vec even = old_max, odd = v_load(fs_at(scores, keys - 1, 0));
    for (int64_t j = 0; j + 1 < keys; j += 2) {
        even = v_max(even, v_load(fs_at(scores, j, 0)));
        odd = v_max(odd, v_load(fs_at(scores, j + 1, 0)));
    }
    const vec new_max = v_max(even, odd), shrink = v_exp(v_sub(old_max, new_max));
    vec tile_sum = v_set(0);
    for (int64_t j = 0; j < keys; j++) {
        vec e = v_exp(v_sub(v_load(fs_at(scores, j, 0)), new_max));
        v_store(fs_at(scores, j, 0), e);
        tile_sum = v_add(tile_sum, e);
    }
    v_store(max, new_max);
    v_store(sum, v_fma(v_load(sum), shrink, tile_sum));
    for (int64_t d = 0; d < out_rows; d++) v_store(fs_at(out, d, 0), v_mul(v_load(fs_at(out, d, 0)), shrink));
}

/* A single query, as in decoding, would fill only one lane. So the lanes run along the keys and the width instead. */
static void attend_alone(const fs_query_block *b, fs_heads out) {
    const fs_attention *a = b->attention;
    const int64_t width = a->value_width;
    float *saved = saved_rows(b, 0).data, *result = memset(query_rows(b, out).data, 0, (size_t)width * sizeof(float));
    float max = -FLT_MAX, sum = 0, weights[FS_KEY_TILE];
    key_tile t;
    t.queue = NULL;
    for (int64_t cursor = 0; next_tile(b, &cursor, &t);) {
        lone_scores(b, &t, weights);
        const float new_max = fmaxf(max, row_max(weights, t.keys)), shrink = v_max_lanes(v_exp(v_set(max - new_max)));
        sum = sum * shrink + sum_exps(weights, t.keys, new_max, weights, (uintptr_t)weights);
        max = new_max;
        if (saves_weights(b)) memcpy(saved + SAVED_REST, weights, (size_t)t.keys * sizeof(float));
        scale_and_shift(result, result, shrink, 0, width);
        for (int64_t first = 0, end; first < t.keys; first = end + 1) { /* each run of visible keys */
            for (end = first; end < t.keys && t.visible[end];) end++;
            if (end > first)
                add_rows(result, weights + first, fs_rows_from(key_rows(b, &t, a->v), first, 0), NULL, end - first,
                         width);
        }
    }
    saved[SAVED_MAX] = max;
    saved[SAVED_INVERSE_SUM] = sum == 0 ? 0 : 1 / sum;
    scale_and_shift(result, result, saved[SAVED_INVERSE_SUM], 0, width);
    if (!saves_weights(b)) memcpy(saved + SAVED_REST, result, (size_t)width * sizeof(float));
}

static void attend(const fs_query_block *b, fs_heads out, float *scratch) {
    const fs_attention *a = b->attention;
    const int64_t width = a->value_width;
    if (b->queries == 1 && !a->dropout.threshold) {
        attend_alone(b, out);
        return;
    }
    workspace w;
    open_workspace(&w, b, scratch);
    load_queries(&w, b);
    float sum[FS_QUERY_BLOCK] = {0};
    for (int i = 0; i < FS_QUERY_BLOCK; i++) w.max[i] = -FLT_MAX; /* finite, so that -inf - max is not NaN */

    const fs_rows saved = saved_rows(b, 0), out_lanes = w.out_lanes;
    fs_fetch_queue queue;
    fs_empty_queue(&queue);
    fs_enqueue(&queue, saved, SAVED_REST, saved_rest_rows(b), b->queries);
    fs_enqueue(&queue, query_rows(b, out), 0, b->queries, width);
    if (b->next) {
        fs_enqueue(&queue, query_rows(b->next, a->q), 0, b->next->queries, a->key_width);
        enqueue_next_keys(&queue, b, a->k, a->key_width);
        enqueue_next_keys(&queue, b, a->v, width);
    }
    key_tile t;
    t.queue = &queue;
    bool started = false;
    for (int64_t cursor = 0; next_tile(b, &cursor, &t); started = true) {
        tile_scores(b, &t, key_rows(b, &t, a->k), w.q_lanes, w.scores);
        for (int64_t i = 0; i < b->queries; i += LANES)
            fold_scores(fs_rows_from(w.scores, 0, i), t.keys, w.max + i, sum + i, fs_rows_from(out_lanes, 0, i),
                        started ? width : 0);
        if (saves_weights(b)) save_rest(b, w.scores, t.keys);
        drop_tile(b, &t, &w, w.scores);
        const fs_rows v = b->paired_values.data ? key_rows(b, &t, a->v) : close_together(b, &t, a->v, width, w.v);
        sum_over_keys(b, &t, w.scores, v, width, 1, out_lanes, started);
    }
    if (!started) clear_lanes(out_lanes, width);

    for (int64_t i = 0; i < b->queries; i += LANES) {
        const int64_t left = b->queries - i;
        vec total = v_load(sum + i); /* zero for a query that sees nothing, whose output is zero */
        vec inverse = v_select(v_equal(total, v_set(0)), v_set(0), v_div(v_set(1), total));
        for (int64_t d = 0; d < width; d++)
            v_store(fs_at(out_lanes, d, i), v_mul(v_load(fs_at(out_lanes, d, i)), inverse));
        v_put(fs_at(saved, SAVED_MAX, i), v_load(w.max + i), left);
        v_put(fs_at(saved, SAVED_INVERSE_SUM, i), inverse, left);
    }
    if (!saves_weights(b)) save_rest(b, out_lanes, width);
    transpose(query_rows(b, out), out_lanes, width, b->queries, false);
}

/* Loads the values from forward that tile_weights needs. */
static void recall_forward(workspace *w, const fs_query_block *b) {
    const fs_rows saved = saved_rows(b, 0);
    for (int64_t i = 0; i < b->queries; i += LANES) {
        v_store(w->max + i, v_get(fs_at(saved, SAVED_MAX, i), b->queries - i));
        v_store(w->inverse_sum + i, v_get(fs_at(saved, SAVED_INVERSE_SUM, i), b->queries - i));
    }
    if (!saves_weights(b)) load_queries(w, b);
}

/* w->scores = the tile's softmax weights, before dropout. */
static void tile_weights(const fs_query_block *b, const key_tile *t, fs_rows k, const workspace *w) {
    const int64_t keys = t->keys, queries = b->queries;
    const bool partial = t->partial, kept = saves_weights(b);
    if (!kept) tile_scores(b, t, k, w->q_lanes, w->scores);
    for (int64_t i = 0; i < queries; i += LANES) {
        const vec max = v_load(w->max + i), inverse_sum = v_load(w->inverse_sum + i);
        const fs_rows scores = fs_rows_from(w->scores, 0, i), exps = fs_rows_from(saved_rows(b, SAVED_REST), 0, i);
        for (int64_t j = 0; j < keys; j++) {
            vec e = kept ? v_get(fs_at(exps, j, 0), queries - i) : v_exp(v_sub(v_load(fs_at(scores, j, 0)), max));
            vec weight = v_mul(e, inverse_sum);
            v_store(fs_at(scores, j, 0), partial ? v_select(visible_lanes(t, j, i), weight, v_set(0)) : weight);
        }
    }
}

static void attention_weights(const fs_query_block *b, fs_heads weights, float *scratch) {
    workspace w;
    open_workspace(&w, b, scratch);
    recall_forward(&w, b);
    key_tile t;
    t.queue = NULL;
    for (int64_t cursor = 0; next_tile(b, &cursor, &t);) {
        tile_weights(b, &t, key_rows(b, &t, b->attention->k), &w);
        transpose(fs_rows_from(query_rows(b, weights), 0, t.first_key), w.scores, t.keys, b->queries, false);
    }
}

/* w->dscores = weights * (dweights - their weighted mean), the softmax's backward pass. means is NULL for a lone tile.
 */
static void tile_score_gradient(const fs_query_block *b, const key_tile *t, const workspace *w, const float *means) {
    const int64_t keys = t->keys;
    const bool partial = t->partial;
    for (int64_t i = 0; i < b->queries; i += LANES) {
        const fs_rows weights = fs_rows_from(w->scores, 0, i), d = fs_rows_from(w->dscores, 0, i);
        vec mean = means ? v_load(means + i) : v_set(0);
        for (int64_t j = 0; j < keys && !means; j++) {
            vec term = v_mul(v_load(fs_at(weights, j, 0)), v_load(fs_at(d, j, 0)));
            mean = v_add(mean, partial ? v_select(visible_lanes(t, j, i), term, v_set(0)) : term);
        }
        for (int64_t j = 0; j < keys; j++) {
            vec ds = v_mul(v_load(fs_at(weights, j, 0)), v_sub(v_load(fs_at(d, j, 0)), mean));
            v_store(fs_at(d, j, 0), partial ? v_select(visible_lanes(t, j, i), ds, v_set(0)) : ds);
        }
    }
}

static void attend_backward(const fs_query_block *b, const fs_attention_grads *grads, fs_rows dk, fs_rows dv,
                            float *by_distance, float *scratch) {
    const fs_attention *a = b->attention;
    const fs_rows dout = query_rows(b, grads->dout), saved = saved_rows(b, SAVED_REST);
    workspace w;
    open_workspace(&w, b, scratch);
    recall_forward(&w, b);
    pack_plain(w.q, fs_as_matrix(query_rows(b, a->q)), b->queries, a->key_width);
    pack_plain(w.dout, fs_as_matrix(dout), b->queries, a->value_width);
    transpose(w.out_lanes, w.dout, b->queries, a->value_width, true);

    float means[FS_QUERY_BLOCK] = {0};
    for (int64_t d = 0; d < a->value_width && !saves_weights(b); d++)
        for (int64_t i = 0; i < b->queries; i += LANES)
            v_store(means + i, v_fma(v_load(fs_at(w.out_lanes, d, i)), v_get(fs_at(saved, d, i), b->queries - i),
                                     v_load(means + i)));

    fs_fetch_queue queue;
    fs_empty_queue(&queue);
    fs_enqueue(&queue, query_rows(b, grads->dq), 0, b->queries, a->key_width);
    if (b->next) {
        const fs_query_block *n = b->next;
        fs_enqueue(&queue, query_rows(n, a->q), 0, n->queries, a->key_width);
        fs_enqueue(&queue, query_rows(n, grads->dout), 0, n->queries, a->value_width);
        fs_enqueue(&queue, saved_rows(n, 0), 0, SAVED_REST + saved_rest_rows(n), n->queries);
        enqueue_next_keys(&queue, b, grads->dk, a->key_width);
        enqueue_next_keys(&queue, b, grads->dv, a->value_width);
        enqueue_next_keys(&queue, b, a->v, a->value_width);
        enqueue_next_keys(&queue, b, a->k, a->key_width);
    }
    key_tile t;
    t.queue = &queue;
    bool started = false;
    for (int64_t cursor = 0; next_tile(b, &cursor, &t); started = true) {
        const int64_t key = t.first_key - b->first_key;
        const fs_rows k = close_together(b, &t, a->k, a->key_width, w.k);
        tile_weights(b, &t, k, &w);
        sum_over_width(b, &t, key_rows(b, &t, a->v), w.out_lanes, a->value_width, 1, w.dscores, false);
        drop_tile(b, &t, &w, w.dscores);
        tile_score_gradient(b, &t, &w, saves_weights(b) ? NULL : means);
        drop_tile(b, &t, &w, w.scores);

        sum_over_queries(b, &t, w.scores, w.dout, a->value_width, 1, fs_rows_from(dv, key, 0));
        sum_over_queries(b, &t, w.dscores, w.q, a->key_width, a->scale, fs_rows_from(dk, key, 0));
        sum_over_keys(b, &t, w.dscores, k, a->key_width, a->scale, w.dq_lanes, started);
        if (by_distance) sum_by_distance(b, &t, w.dscores, by_distance + b->keys - 1);
        if (grads->dbias.data)
            transpose(fs_rows_from(query_rows(b, grads->dbias), 0, t.first_key), w.dscores, t.keys, b->queries, false);
    }
    if (!started) clear_lanes(w.dq_lanes, a->key_width);
    transpose(query_rows(b, grads->dq), w.dq_lanes, a->key_width, b->queries, false);
}
