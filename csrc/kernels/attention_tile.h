/* One tile of attention: which of its pairs are visible, its scores, and matmuls that respect
 * the mask.
 *
 * A tile is (keys, queries), with the queries along the lanes. Keys and values are then only ever
 * broadcast, so they need no packing.
 */

typedef struct {
    int64_t first_key, keys;       /* first_key counts within the head, like the block's */
    uint64_t visible[FS_KEY_TILE]; /* bit i: query i of the block may see this key */
    bool partial;                  /* some pair is masked */
    /* Keys from here on are hidden from the first HALF_BLOCK queries, as on a causal diagonal, and
     * the matmuls leave that corner out. */
    int64_t corner;
    fs_fetch_queue *queue; /* memory for the tile's matmuls to prefetch */
} key_tile;

enum { HALF_BLOCK = FS_QUERY_BLOCK / 2, SMALLEST_CORNER = 16 };

/* A rectangle of a tile. */
typedef struct {
    int64_t first_key, keys, first_query, queries;
} band;

FS_INLINE int band_count(const key_tile *t) { return t->corner < t->keys ? 2 : 1; }

FS_INLINE band tile_band(const fs_query_block *b, const key_tile *t, int index) {
    return index == 0 ? (band){0, t->corner, 0, b->queries}
                      : (band){t->corner, t->keys - t->corner, HALF_BLOCK, b->queries - HALF_BLOCK};
}

FS_INLINE fs_rows query_rows(const fs_query_block *b, fs_heads x) {
    return fs_head_rows(x, b->batch, b->head, b->first_query);
}

FS_INLINE fs_rows key_rows(const fs_query_block *b, const key_tile *t, fs_heads x) {
    return fs_head_rows(x, b->batch, b->key_head, t->first_key);
}

FS_INLINE lane_mask visible_lanes(const key_tile *t, int64_t key, int64_t query) {
    return mask_from_bits((uint32_t)(t->visible[key] >> query));
}

static void apply_mask(const fs_query_block *b, int64_t first_key, int64_t keys, uint64_t *visible) {
    const fs_mask m = b->attention->mask;
    const uint8_t *mask = m.data + b->batch * m.batch + b->head * m.head + b->first_query * m.row + first_key * m.col;
    if (m.row == 0) { /* a padding mask, which is the same for all queries */
        for (int64_t j = 0; j < keys; j++) visible[j] = mask[j * m.col] ? visible[j] : 0;
        return;
    }
    /* Eight queries to a byte, in loops that the compiler vectorises. */
    for (int64_t first = 0; first < b->queries; first += 8) {
        uint8_t hidden[FS_KEY_TILE] = {0};
        for (int64_t i = first; i < fs_min(first + 8, b->queries); i++) {
            const uint8_t *row = mask + i * m.row, bit = (uint8_t)(1u << (i - first));
            if (m.col == 1)
                for (int64_t j = 0; j < keys; j++) hidden[j] |= row[j] ? 0 : bit;
            else
                for (int64_t j = 0; j < keys; j++) hidden[j] |= row[j * m.col] ? 0 : bit;
        }
        for (int64_t j = 0; j < keys; j++) visible[j] &= ~((uint64_t)hidden[j] << first);
    }
}

/* The bits of a block's queries from `first` on. */
FS_INLINE uint64_t queries_from(int64_t first) {
    return first >= FS_QUERY_BLOCK ? 0 : ~(uint64_t)0 << fs_max(first, 0);
}

/* Finds the next tile at or after *cursor, a key of the sequence, in which anything is visible,
 * and trims the keys that no query sees off both its ends. */
static bool next_tile(const fs_query_block *b, int64_t *cursor, key_tile *t) {
    const fs_attention *a = b->attention;
    const uint64_t everyone = ~(uint64_t)0 >> (FS_QUERY_BLOCK - b->queries);
    const int64_t behind = a->window ? a->window - 1 : a->queries + a->keys; /* how far a query sees */
    const int64_t ahead = a->causal ? 0 : behind;
    const int64_t end = fs_min(b->keys, b->diagonal + b->queries + ahead);
    *cursor = fs_max(*cursor, b->diagonal - behind);
    while (*cursor < end) {
        int64_t start = *cursor, low = 0, high = fs_min(FS_KEY_TILE, end - start);
        *cursor += high;
        const int64_t level = start - b->diagonal; /* the query that is aligned with the tile's first key */
        if (level + high - 1 <= ahead && level + behind >= b->queries - 1)
            for (int64_t j = 0; j < high; j++) t->visible[j] = everyone;
        else
            for (int64_t j = 0; j < high; j++)
                t->visible[j] = everyone & queries_from(level + j - ahead) & ~queries_from(level + j + behind + 1);
        if (a->mask.data) apply_mask(b, b->first_key + start, high, t->visible);

        while (low < high && !t->visible[high - 1]) high--;
        while (low < high && !t->visible[low]) low++;
        if (low == high) continue;
        t->first_key = b->first_key + start + low;
        t->keys = high - low;
        if (low) memmove(t->visible, t->visible + low, (size_t)t->keys * sizeof *t->visible);
        uint64_t common = everyone;
        for (int64_t j = 0; j < t->keys; j++) common &= t->visible[j];
        t->partial = common != everyone;
        for (t->corner = t->keys; t->corner > 0 && !(t->visible[t->corner - 1] << HALF_BLOCK);) t->corner--;
        if (t->keys - t->corner < SMALLEST_CORNER) t->corner = t->keys;
        return true;
    }
    return false;
}

FS_INLINE void multiply_plain(const fs_query_block *queries, const key_tile *t, int64_t rows, int64_t cols,
                              int64_t depth, fs_matrix a, fs_rows paired_a, fs_rows b, fs_rows c, float alpha,
                              bool accumulate) {
    const fs_block block = {.rows = rows,
                            .cols = cols,
                            .depth = depth,
                            .a = a,
                            .paired_a = paired_a,
                            .b = b,
                            .b_strip = STRIP_WIDTH,
                            .c = c,
                            .alpha = alpha,
                            .queue = t->queue,
                            .addend = accumulate ? c : (fs_rows){0}};
    if (queries->multiply_rounded && fs_repays_rounding(&block))
        queries->multiply_rounded(&block, queries->rounding_scratch);
    else multiply(&block);
}

/* A band's part of the keys that were rounded beforehand, or data NULL. */
FS_INLINE fs_rows paired_keys_of(const fs_query_block *b, const key_tile *t, band r) {
    if (!b->paired_keys.data) return (fs_rows){0};
    return fs_rows_from(b->paired_keys, t->first_key - b->first_key + r.first_key, 0);
}

/* Likewise for the values. Two keys share a word, so the band must not divide a pair. */
FS_INLINE fs_rows paired_values_of(const fs_query_block *b, const key_tile *t, band r) {
    const int64_t first = t->first_key - b->first_key + r.first_key;
    if (!b->paired_values.data || first % 2 || (r.keys % 2 && first + r.keys < b->keys)) return (fs_rows){0};
    return fs_rows_from(b->paired_values, 0, first / 2);
}

/* pairs (keys, queries) = alpha * x lanes, where x is (keys, width) and lanes (width, queries).
 * Masked pairs may be left as they were. */
static void sum_over_width(const fs_query_block *b, const key_tile *t, fs_rows x, fs_rows lanes, int64_t width,
                           float alpha, fs_rows pairs, bool accumulate) {
    for (int i = 0; i < band_count(t); i++) {
        const band r = tile_band(b, t, i);
        multiply_plain(b, t, r.keys, fs_round_up(r.queries, LANES), width,
                       fs_as_matrix(fs_rows_from(x, r.first_key, 0)), paired_keys_of(b, t, r),
                       fs_rows_from(lanes, 0, r.first_query), fs_rows_from(pairs, r.first_key, r.first_query), alpha,
                       accumulate);
    }
}

/* Returns how many positions the tile's key lies after the block's query. */
FS_INLINE int64_t delta_of(const fs_query_block *b, const key_tile *t, int64_t key, int64_t query) {
    return t->first_key - b->first_key + key - (b->diagonal + query);
}

/* The head's distance bias, to be indexed by delta. */
FS_INLINE const float *distance_terms(const fs_query_block *b) {
    const fs_distance_bias *bias = &b->attention->distance_bias;
    return fs_at(bias->table, b->head, bias->reach - 1);
}

/* A tile has one delta along each diagonal. They are numbered by falling delta, from its last key and first query, so
 * that a key's queries meet consecutive ones. */
enum { MOST_DIAGONALS = FS_KEY_TILE + FS_QUERY_BLOCK };

FS_INLINE int64_t diagonal_of(const key_tile *t, int64_t key, int64_t query) { return t->keys - 1 - key + query; }

static void add_distance_bias(const fs_query_block *b, const key_tile *t, fs_rows scores) {
    const int64_t keys = t->keys, queries = b->queries;
    const float *greatest = distance_terms(b) + delta_of(b, t, keys - 1, 0);
    float diagonals[MOST_DIAGONALS] = {0};
    for (int64_t n = 0; n < keys + queries - 1; n++) diagonals[n] = greatest[-n];
    for (int64_t j = 0; j < keys; j++) {
        const float *terms = diagonals + diagonal_of(t, j, 0);
        float *row = fs_at(scores, j, 0);
        for (int64_t i = 0; i < queries; i += LANES) v_store(row + i, v_add(v_load(row + i), v_load(terms + i)));
    }
}

/* The gradient of the distance bias. It adds each diagonal of dscores to by_delta[its delta]. */
static void sum_by_distance(const fs_query_block *b, const key_tile *t, fs_rows dscores, float *by_delta) {
    const int64_t keys = t->keys, queries = b->queries;
    float diagonals[MOST_DIAGONALS] = {0};
    for (int64_t j = 0; j < keys; j++) {
        float *sums = diagonals + diagonal_of(t, j, 0);
        const float *row = fs_at(dscores, j, 0);
        for (int64_t i = 0; i < queries; i += LANES)
            v_store(sums + i, v_add(v_load(sums + i), v_fill_tail(v_load(row + i), queries - i, 0)));
    }
    float *greatest = by_delta + delta_of(b, t, keys - 1, 0);
    for (int64_t n = 0; n < keys + queries - 1; n++) greatest[-n] += diagonals[n];
}

/* The scores of a block's only query, with the keys along the lanes instead. */
static void lone_scores(const fs_query_block *b, const key_tile *t, float scores[FS_KEY_TILE]) {
    const fs_attention *a = b->attention;
    const float *bias = a->bias.data ? fs_at(query_rows(b, a->bias), 0, t->first_key) : NULL;
    dot_rows(scores, query_rows(b, a->q).data, key_rows(b, t, a->k), NULL, t->keys, a->key_width);
    for (int64_t j = 0; j < t->keys; j++)
        scores[j] = t->visible[j] ? a->scale * scores[j] + (bias ? bias[j] : 0) : -INFINITY;
    if (!a->distance_bias.table.data) return;
    const float *terms = distance_terms(b) + delta_of(b, t, 0, 0);
    for (int64_t j = 0; j < t->keys; j++) scores[j] += t->visible[j] ? terms[j] : 0;
}

/* scores = scale * k q^T + both biases, and -inf where masked. */
static void tile_scores(const fs_query_block *b, const key_tile *t, fs_rows k, fs_rows q_lanes, fs_rows scores) {
    const fs_attention *a = b->attention;
    if (b->queries == 1) { /* the same bits as in attend_alone, whose maximum is subtracted from them */
        float lone[FS_KEY_TILE];
        lone_scores(b, t, lone);
        for (int64_t j = 0; j < t->keys; j++) v_store(fs_at(scores, j, 0), v_set(lone[j]));
        return;
    }
    const int64_t lanes = fs_round_up(b->queries, LANES);
    if (a->bias.data)
        transpose(scores, fs_rows_from(query_rows(b, a->bias), 0, t->first_key), b->queries, t->keys, true);
    sum_over_width(b, t, k, q_lanes, a->key_width, a->scale, scores, a->bias.data != NULL);
    if (a->distance_bias.table.data) add_distance_bias(b, t, scores);
    if (!t->partial) return;
    for (int64_t i = 0; i < lanes; i += LANES)
        for (int64_t j = 0; j < t->keys; j++)
            v_store(fs_at(scores, j, i),
                    v_select(visible_lanes(t, j, i), v_load(fs_at(scores, j, i)), v_set(-INFINITY)));
}

static bool all_finite(fs_rows x, int64_t rows, int64_t cols) {
    vec poison = v_set(0); /* 0 * x is NaN unless x is finite */
    for (int64_t i = 0; i < rows; i++) {
        vec row = v_set(0);
        for (int64_t j = 0; j < cols; j += LANES) row = v_fma(v_set(0), v_get(fs_at(x, i, j), cols - j), row);
        poison = v_add(poison, row);
    }
    return v_sum_lanes(poison) == 0;
}

FS_INLINE void clear_lanes(fs_rows x, int64_t rows) { memset(x.data, 0, (size_t)(rows * x.row) * sizeof(float)); }

/* The two matmuls below sum over a tile whose masked pairs are zero. That is exact unless the
 * other operand holds an inf or a NaN; then they take a slow path that skips those pairs. */

/* sums (width, queries) = alpha * x^T weights, or that added to it, where x is (keys, width) */
static void sum_over_keys(const fs_query_block *b, const key_tile *t, fs_rows weights, fs_rows x, int64_t width,
                          float alpha, fs_rows sums, bool accumulate) {
    if (!t->partial || all_finite(x, t->keys, width)) {
        for (int i = 0; i < band_count(t); i++) {
            const band r = tile_band(b, t, i);
            multiply_plain(b, t, width, fs_round_up(r.queries, LANES), r.keys,
                           fs_transposed(fs_as_matrix(fs_rows_from(x, r.first_key, 0))), paired_values_of(b, t, r),
                           fs_rows_from(weights, r.first_key, r.first_query), fs_rows_from(sums, 0, r.first_query),
                           alpha, accumulate || i > 0);
        }
        return;
    }
    if (!accumulate) clear_lanes(sums, width);
    for (int64_t j = 0; j < t->keys; j++)
        for (int64_t i = 0; i < b->queries; i++)
            if (t->visible[j] >> i & 1)
                for (int64_t d = 0; d < width; d++)
                    *fs_at(sums, d, i) += alpha * *fs_at(weights, j, i) * *fs_at(x, j, d);
}

/* sums (keys, width) += alpha * weights x, where x is (queries, width) and padded */
static void sum_over_queries(const fs_query_block *b, const key_tile *t, fs_rows weights, fs_rows x, int64_t width,
                             float alpha, fs_rows sums) {
    if (!t->partial || all_finite(x, b->queries, width)) {
        for (int i = 0; i < band_count(t); i++) {
            const band r = tile_band(b, t, i);
            multiply_plain(b, t, r.keys, width, r.queries,
                           fs_as_matrix(fs_rows_from(weights, r.first_key, r.first_query)), (fs_rows){0},
                           fs_rows_from(x, r.first_query, 0), fs_rows_from(sums, r.first_key, 0), alpha, true);
        }
        return;
    }
    for (int64_t j = 0; j < t->keys; j++)
        for (int64_t i = 0; i < b->queries; i++)
            if (t->visible[j] >> i & 1)
                add_scaled(fs_at(sums, j, 0), fs_at(x, i, 0), alpha * *fs_at(weights, j, i), width);
}
