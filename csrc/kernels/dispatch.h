/* The single-threaded kernels that each instruction set exports, and their arguments. */
#ifndef FS_KERNELS_DISPATCH_H
#define FS_KERNELS_DISPATCH_H

#include "fastseq.h"
#include "kernels/fetch_queue.h"
#include "runtime/compiler.h"

enum { FS_TILE_ROWS = 6 }; /* the greatest height of the matmul's register tile */

enum { FS_COLUMN_RUN = 12 }; /* top-k skips this many logits at once if their maximum is too small */

/* A row length for scratch: an odd number of cache lines, so that the rows fall into different cache sets. */
FS_INLINE int64_t fs_spread_row(int64_t floats) { return (fs_ceil_div(floats, FS_LINE_FLOATS) | 1) * FS_LINE_FLOATS; }

/* c = alpha * a b + addend, small enough for b to stay in cache. b is read in whole vectors, so
 * its rows are padded to a multiple of the lanes. */
typedef struct {
    int64_t rows, cols, depth;
    fs_matrix a;     /* any strides */
    fs_rows b;       /* the first strip_width columns */
    int64_t b_strip; /* the stride between strips; strip_width if b is a plain matrix */
    fs_rows c;
    float alpha;
    fs_rows addend;    /* c itself, a bias with row stride 0, or data NULL */
    bool cold;         /* a and c come from memory, so each tile fetches ahead in them, if a and b are packed */
    fs_rows unrounded; /* or data NULL: the floats that a was rounded from, in which cold tiles fetch ahead instead */
    fs_rows paired_a;  /* or data NULL: a as pair_rows gives it, so that multiply_rounded need not round it again */
    const float *upcoming; /* or NULL: the next b, fetched likewise; not with cold */
    int64_t upcoming_floats;
    bool upcoming_is_cold; /* so that every line of it is prefetched, and not left to the hardware */
    bool b_goes_on;        /* whether to prefetch as many rows again of an unpacked b */
    fs_fetch_queue *queue; /* or NULL */
    fs_epilogue epilogue;  /* for each row of tiles, while it is in the level 1 cache */
} fs_block;

FS_INLINE int64_t fs_paired_depth(int64_t depth) { return fs_ceil_div(depth, 2); }

/* Multiplies a block of floats in mixed precision. It rounds both operands into the scratch first. */
typedef void (*fs_rounded_multiply)(const fs_block *block, float *scratch);

FS_INLINE int64_t fs_rounding_floats(int64_t rows, int64_t cols, int64_t depth) {
    enum { WIDEST_STRIP = 64 };
    return fs_spread_row(fs_paired_depth(depth)) * (fs_spread_row(rows) + fs_round_up(cols, WIDEST_STRIP));
}

/* Below these sides, rounding costs more than it saves. A fused kernel's block is in cache, so it gains sooner. */
enum { FS_SHORTEST_ROUNDED_MATMUL = 48, FS_SHORTEST_ROUNDED_BLOCK = 32 };

FS_INLINE bool fs_repays_rounding(const fs_block *block) {
    return fs_min(fs_min(block->rows, block->cols), block->depth) >= FS_SHORTEST_ROUNDED_BLOCK;
}

/* The layout of one group of a quantised row: its float scale, the initial value of its sums, and then its integers. */
enum { FS_GROUP_FACTOR, FS_GROUP_START, FS_GROUP_HEAD, FS_GROUP_WORDS = FS_GROUP_HEAD + FS_INPUT_GROUP / 4 };

/* A block of a quantised matmul: some strips, and at least one row. */
typedef struct {
    const fs_quantized *b;
    int64_t rows, first_strip, end_strip;
    const uint32_t *a; /* (rows, a_row), from round_row */
    int64_t a_row;
    const float *bias; /* this and c begin at strip 0 */
    fs_rows c;
} fs_quantized_block;

FS_INLINE int64_t fs_group_depth(int bits) { return bits == 4 ? FS_GROUP_OF_4_BITS : FS_GROUP_OF_8_BITS; }
FS_INLINE int64_t fs_input_groups(const fs_quantized *b) {
    return b->groups * fs_group_depth(b->bits) / FS_INPUT_GROUP;
}
FS_INLINE int64_t fs_lines_of_strip(const fs_quantized *b) {
    return b->groups * fs_group_depth(b->bits) * b->bits / 32;
}

/* One stage of a cell's time step, for some rows and some hidden units. fs_recurrence has the names. */
typedef struct {
    int64_t rows, units;
    int64_t gate_stride; /* from one gate to the next in gates and dgates: H */
    fs_rows recurrent;   /* the stage's matmul result: in forward gate after gate, in backward a gradient */
    fs_rows gates, h_before, memory;
    fs_rows h;                /* forward: written; backward: the gradient from above */
    fs_rows h_after, c_after; /* forward only: where the next step will look for its state */
    fs_rows dgates;           /* backward only */
    fs_rows carried;          /* backward only, updated in place: the LSTM's dc, or the GRU's dh that skips Wh */
} fs_cell_step;

enum {
    FS_PANEL = 64, /* columns of h Wh that are formed and consumed together */
    FS_MOST_STAGES = 2,
};

/* Attention works on this many queries at a time, one per lane, so that a key's visibility is one
 * 64-bit word and the softmax never sums across lanes. */
enum { FS_QUERY_BLOCK = 64 };

/* Up to FS_QUERY_BLOCK queries of one head, and all the keys of their sequence. */
typedef struct fs_query_block {
    const fs_attention *attention;
    const struct fs_query_block *next; /* to prefetch, or NULL */
    int64_t batch, head, key_head;
    int64_t first_query, queries;
    int64_t first_key, keys;
    int64_t diagonal; /* query i of the block is aligned with key diagonal + i, the last that it sees if causal */
    fs_rounded_multiply multiply_rounded; /* NULL in float32 */
    float *rounding_scratch;
    /* Or data NULL: the sequence's keys (keys, key_width) and transposed values (value_width, keys), from pair_rows. */
    fs_rows paired_keys, paired_values;
} fs_query_block;

FS_INLINE int64_t fs_attention_scratch_floats(const fs_attention *attention) {
    const int64_t widths = fs_spread_row(attention->key_width) + fs_spread_row(attention->value_width);
    return FS_QUERY_BLOCK * (2 * FS_KEY_TILE + 3 * widths) + FS_KEY_TILE * widths;
}

/* A tile's matmuls sum over the width, over the keys or over the queries. */
FS_INLINE int64_t fs_attention_rounding_floats(const fs_attention *attention) {
    const int64_t width = fs_max(attention->key_width, attention->value_width);
    return fs_max(fs_rounding_floats(FS_KEY_TILE, FS_QUERY_BLOCK, width),
                  fs_max(fs_rounding_floats(width, FS_QUERY_BLOCK, FS_KEY_TILE),
                         fs_rounding_floats(FS_KEY_TILE, width, FS_QUERY_BLOCK)));
}

enum { FS_CACHE_SPAN = 128, FS_HEADS_AT_ONCE = 4 };

/* Up to FS_CACHE_SPAN slots of one head of a KV cache, and up to FS_HEADS_AT_ONCE query heads that share it. */
typedef struct {
    int64_t heads, width;
    bool paired; /* whether the cache is in bfloat16 */
    float scale;
    const float *q; /* (heads, width) */
    fs_rows keys, values;
    const int64_t *slots;
    int64_t count;
    fs_rows next_keys; /* these three describe the next span, to prefetch */
    const int64_t *next_slots;
    int64_t next_count;
    float *weights; /* (heads, FS_CACHE_SPAN) */
} fs_cache_span;

/* The rows of one head, from `row` on. */
FS_INLINE fs_rows fs_head_rows(fs_heads x, int64_t batch, int64_t head, int64_t row) {
    return (fs_rows){x.data + batch * x.batch + head * x.head + row * x.row, x.row};
}

FS_INLINE float *fs_at(fs_rows x, int64_t row, int64_t col) { return x.data + row * x.row + col; }
FS_INLINE fs_rows fs_rows_from(fs_rows x, int64_t row, int64_t col) { return (fs_rows){fs_at(x, row, col), x.row}; }
FS_INLINE fs_matrix fs_as_matrix(fs_rows x) { return (fs_matrix){x.data, x.row, 1}; }
FS_INLINE fs_matrix fs_transposed(fs_matrix x) { return (fs_matrix){x.data, x.col, x.row}; }
FS_INLINE fs_matrix fs_matrix_from(fs_matrix x, int64_t row, int64_t col) {
    return (fs_matrix){x.data + row * x.row + col * x.col, x.row, x.col};
}

/* The words that hold this depth of the stored matrix, from this column to the end of its strip. */
FS_INLINE const float *fs_words_at(const fs_bfloat16 *b, int64_t depth, int64_t col) {
    return (const float *)b->words + (col / FS_STRIP * b->lines + depth / 2) * FS_STRIP + col % FS_STRIP;
}

FS_INLINE fs_epilogue fs_epilogue_from(fs_epilogue e, int64_t row, int64_t col) {
    if (e.slopes.data) e.slopes = fs_rows_from(e.slopes, row, col);
    if (e.shortcut.data) e.shortcut = fs_rows_from(e.shortcut, row, col);
    return e;
}

/* One elementwise function on a run of elements: out = function(x) * factors, where NULL factors are ones. */
typedef struct {
    const char *name;
    void (*forward)(const float *x, const float *factors, int64_t count, float *out);
    void (*backward)(const float *x, const float *factors, int64_t count, const float *dout, float *dx,
                     float *dfactors);
} fs_function_kernels;

typedef struct {
    const char *name;
    int64_t lanes, strip_width;
    float one; /* 1, encoded as an element of multiply's operands */

#define KERNEL(result, name, parameters) result(*name) parameters;
#include "kernels/list.h"
#undef KERNEL

    /* Only the bfloat16 kernels have these. Their `multiply` takes pairs, and their pack_bfloat16 gives them. */
    void (*pair_rows)(fs_rows to, fs_matrix a, int64_t rows, int64_t depth);
    void (*pair_strips)(fs_rows to, int64_t strip, fs_matrix b, int64_t depth, int64_t cols); /* each is to.row wide */
    fs_rounded_multiply multiply_rounding_a; /* b is already in pairs, but the depth counts floats */
    fs_rounded_multiply multiply_rounded;

    /* These families of kernels are looked up by number. */
    const fs_function_kernels *functions; /* ends with an entry whose name is NULL */
    void (*cell_forward[FS_CELL_KINDS][FS_MOST_STAGES])(const fs_cell_step *step);
    void (*cell_backward[FS_CELL_KINDS][FS_MOST_STAGES])(const fs_cell_step *step);
} fs_kernels;

#endif
