/* Attention of a few query heads over one span of a KV cache, which is read once for all of them.
 *
 * A key or a value is handled as two halves, since that is how a cache of bfloat16 pairs its elements.
 */

typedef struct {
    vec first, second;
} halves;

/* Loads up to LANES elements from each half of a row of `width` floats, starting at p. */
FS_INLINE halves load_halves(const float *row, int64_t p, int64_t left, int64_t width, const bool paired) {
    const int64_t half = (width + 1) / 2;
    const vec x = v_get(row + p, left);
    if (paired) return (halves){first_of_pairs(x), second_of_pairs(x)};
    return (halves){x, v_get(row + half + p, width - half - p)};
}

FS_INLINE void fetch_slot(fs_rows x, int64_t slot, int64_t words) {
    for (int64_t j = 0; j < words; j += FS_LINE_FLOATS) prefetch_later(address_of(x.data, slot * x.row + j));
}

#define EACH_HEAD(h)                  \
    FS_UNROLLED (h, FS_HEADS_AT_ONCE) \
        if (h < heads)

FS_INLINE void score_keys(const fs_cache_span *s, const int heads, const bool paired) {
    const int64_t width = s->width, half = (width + 1) / 2, count = s->count;
    for (int64_t first = 0; first < count; first += 2) {
        const float *keys[2]; /* a lone last key is listed twice */
        vec sums[2][FS_HEADS_AT_ONCE];
        FS_UNROLLED (j, 2) {
            const int64_t slot = s->slots[fs_min(first + j, count - 1)];
            keys[j] = fs_at(s->keys, slot, 0);
            fetch_slot(s->values, slot, paired ? half : width);
            EACH_HEAD(h) sums[j][h] = v_set(0);
        }
        FOR_VECTORS(p, left, half, {
            halves key[2];
            FS_UNROLLED (j, 2) key[j] = load_halves(keys[j], p, left, width, paired);
            EACH_HEAD(h) {
                const float *q = s->q + h * width;
                const vec low = v_get(q + p, left), high = v_get(q + half + p, paired ? left : width - half - p);
                FS_UNROLLED (j, 2) sums[j][h] = v_fma(high, key[j].second, v_fma(low, key[j].first, sums[j][h]));
            }
        });
        FS_UNROLLED (j, 2) EACH_HEAD(h) s->weights[h * FS_CACHE_SPAN + first + j] = s->scale * v_sum_lanes(sums[j][h]);
    }
}

/* Sums `vectors` vectors from each half of the values, starting at p. */
FS_INLINE void mix_columns(const fs_cache_span *s, fs_rows out, int64_t p, int64_t left, const int vectors,
                           const int heads, const bool paired) {
    const int64_t width = s->width, half = (width + 1) / 2, upcoming = p == 0 ? s->next_count : 0;
    halves sums[FS_HEADS_AT_ONCE][2];
    EACH_HEAD(h)
    FS_UNROLLED (v, 2) sums[h][v] = (halves){v_set(0), v_set(0)};
    for (int64_t j = 0; j < s->count; j++) {
        if (j < upcoming) fetch_slot(s->next_keys, s->next_slots[j], paired ? half : width);
        const float *row = fs_at(s->values, s->slots[j], 0);
        FS_UNROLLED (v, 2) {
            if (v >= vectors) break;
            const halves value = load_halves(row, p + v * LANES, left, width, paired);
            EACH_HEAD(h) {
                const vec weight = v_set(s->weights[h * FS_CACHE_SPAN + j]);
                sums[h][v].first = v_fma(weight, value.first, sums[h][v].first);
                sums[h][v].second = v_fma(weight, value.second, sums[h][v].second);
            }
        }
    }
    for (int64_t j = s->count; j < upcoming; j++) fetch_slot(s->next_keys, s->next_slots[j], paired ? half : width);
    EACH_HEAD(h)
    FS_UNROLLED (v, 2) {
        const int64_t col = p + v * LANES;
        if (v >= vectors) break;
        v_put(fs_at(out, h, col), sums[h][v].first, left);
        v_put(fs_at(out, h, half + col), sums[h][v].second, width - half - col);
    }
}

FS_INLINE void mix_values(const fs_cache_span *s, fs_rows out, const int heads, const bool paired) {
    const int64_t half = (s->width + 1) / 2;
    int64_t p = 0;
    for (; heads <= 2 && p + 2 * LANES <= half; p += 2 * LANES) mix_columns(s, out, p, LANES, 2, heads, paired);
    for (; p + LANES <= half; p += LANES) mix_columns(s, out, p, LANES, 1, heads, paired);
    if (p < half) mix_columns(s, out, p, half - p, 1, heads, paired);
}

/* Makes the number of heads and the format constants, so that the sums stay in registers. */
#define WITH_CONSTANTS(s, function, ...)                                                  \
    FS_UNROLLED (index, FS_HEADS_AT_ONCE) {                                               \
        if (s->heads == index + 1 && s->paired) function(__VA_ARGS__, index + 1, true);   \
        if (s->heads == index + 1 && !s->paired) function(__VA_ARGS__, index + 1, false); \
    }

static void score_span(const fs_cache_span *s) { WITH_CONSTANTS(s, score_keys, s) }
static void mix_span(const fs_cache_span *s, fs_rows out) { WITH_CONSTANTS(s, mix_values, s, out) }
