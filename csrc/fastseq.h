/* The C API. Data is float32; sizes and strides count elements.
 *
 * Callers check sizes and ids first. Outputs never overlap inputs unless a function says so.
 * Functions that return fs_status fail only for lack of memory.
 *
 *   N batch    T steps     D input width    H hidden width    G gates
 *   R rows     V classes, or embeddings
 */
#ifndef FASTSEQ_H
#define FASTSEQ_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum { FS_OK, FS_NO_MEMORY } fs_status;

/* Element (i, j) is data[i * row + j * col]. */
typedef struct {
    float *data;
    int64_t row, col;
} fs_matrix;

/* Element (i, j) is data[i * row + j]. */
typedef struct {
    float *data;
    int64_t row;
} fs_rows;

/* ---- Runtime ---- */

enum { FS_MAX_THREADS = 256, FS_IDLE_MEMORY_CAP = 256 << 20 };

/* Call once, before anything else. Picks the widest instruction set; starts no thread. */
void fs_init(void);

/* Names the instruction sets that both this build and this CPU support, widest last. Returns NULL past the end. */
const char *fs_isa_name(int index);
void fs_select_isa(int index);
const char *fs_current_isa(void);

/* Large matmuls round their operands to bfloat16 if that is requested and the current instruction set supports it. */
bool fs_has_bf16(void);
void fs_want_bf16(bool wanted);
bool fs_uses_bf16(void);

void fs_set_threads(int threads); /* 1 to FS_MAX_THREADS, the caller included */
int fs_get_threads(void);
void fs_set_cache_bytes(int64_t bytes); /* one core's share of L2 cache, if the OS knows better than CPUID */

/* Between these two calls, only one thread may call the ops. Each job logs its kind, its estimated cycles, its thread
 * count, its task count and each task's seconds. fs_end_trace returns how many numbers that made, even if they did not
 * all fit. */
void fs_begin_trace(double *log, int64_t room);
int64_t fs_end_trace(void);

/* Allocates blocks aligned to a cache line. Freed blocks are kept for reuse, up to FS_IDLE_MEMORY_CAP bytes. */
void *fs_alloc(size_t bytes);
void fs_free(void *block);
size_t fs_idle_memory(void);

/* ---- Matrix multiplication: c = alpha * a b + (bias, or c itself, or nothing) ---- */

typedef enum { FS_NO_ACTIVATION, FS_RELU, FS_GELU, FS_GELU_TANH, FS_SWISH } fs_activation;

/* The epilogue is applied to a finished c. Forward applies the activation and writes its slopes (derivatives), and
 * backward multiplies by them. ReLU writes no slopes, since backward can derive them from its output. */
typedef struct {
    fs_activation activation;
    bool backward;
    fs_rows slopes;   /* (rows, cols); in forward its data may be NULL */
    fs_rows shortcut; /* (rows, cols) or data NULL; it is added before the activation, if there is one */
} fs_epilogue;

enum { FS_STRIP = 16 }; /* the columns that lie side by side in a matrix of fewer than 32 bits */

/* A matrix in bfloat16. A word holds an even depth in its upper half, and the next in its lower. Padding is zero. */
typedef struct {
    const uint32_t *words; /* (strips, lines, FS_STRIP) */
    int64_t lines;         /* fs_bfloat16_lines of the stored depth */
    bool transposed;
    int64_t first_row, first_col; /* where a block of it begins, after any transposition; callers give zeros */
} fs_bfloat16;

int64_t fs_bfloat16_lines(int64_t depth);
fs_status fs_round_to_bfloat16(fs_matrix matrix, int64_t depth, int64_t cols, uint32_t *words);

typedef struct {
    int64_t rows, cols, depth;
    fs_matrix a; /* (rows, depth); one of its strides is 1 */
    fs_matrix b; /* (depth, cols); one of its strides is 1 */
    fs_rows c;   /* (rows, cols) */
    float alpha;
    bool accumulate;   /* add to c and b_sums instead of overwriting them */
    const float *bias; /* (cols) or NULL; not with accumulate */
    float *b_sums;     /* (cols) or NULL: alpha times the column sums of b, a bias gradient */
    fs_epilogue epilogue;
    const float *packed_b; /* or NULL: b as packed by fs_pack, which is read instead of b where that helps */
    /* Unless its words are NULL, this takes the place of b. Then a has contiguous rows and there are no b_sums. If it
     * is not transposed, cols is a multiple of FS_STRIP. */
    fs_bfloat16 bfloat16_b;
} fs_matmul_args;

fs_status fs_matmul(const fs_matmul_args *args);

/* Packs b into (strips, depth, fs_strip_width()), the layout for the current instruction set. */
int64_t fs_strip_width(void);
void fs_pack(fs_matrix b, int64_t depth, int64_t cols, float *strips);

/* ---- Quantised matrices ---- */

enum { FS_GROUP_OF_8_BITS = 64, FS_GROUP_OF_4_BITS = 32, FS_INPUT_GROUP = 32 };

/* A matrix (depth, strips * FS_STRIP). A weight is an integer times the scale of its group, a run of one column.
 *
 * A 32-bit word holds the codes of four consecutive depths, in bytes 0, 2, 1 and 3. With 4 bits, those codes are the
 * low halves of the bytes, and the next four depths are the high halves. */
typedef struct {
    int bits; /* 8 or 4 */
    int64_t depth, groups, strips;
    const uint32_t *codes; /* (strips, groups, words of a group, FS_STRIP) */
    const float *scales;   /* (strips, groups, FS_STRIP) */
    const int8_t *levels;  /* (16): the integer for each code of 4 bits */
} fs_quantized;

/* c = a b + bias. Each FS_INPUT_GROUP values in a row of a are first rounded to 8 bits; see round_row.h. */
typedef struct {
    int64_t rows;
    fs_rows a; /* (rows, depth) */
    fs_quantized b;
    fs_rows c;         /* (rows, strips * FS_STRIP) */
    const float *bias; /* as wide as c, or NULL */
    fs_epilogue epilogue;
} fs_quantized_matmul_args;

fs_status fs_matmul_quantized(const fs_quantized_matmul_args *args);
fs_status fs_dequantize(const fs_quantized *matrix, fs_rows out);

/* Rounds the transpose of some columns of a matrix to 8 bits. The result's depth is cols, and it is padded with zeros.
 */
typedef struct {
    fs_quantized matrix;
    int64_t first, cols; /* first is below FS_STRIP */
    uint32_t *codes;     /* this and scales are laid out as in fs_quantized */
    float *scales;
} fs_transpose_args;

fs_status fs_transpose_quantized(const fs_transpose_args *args);

/* ---- A window that slides over images (batch, down.length, across.length, channels) ---- */

typedef struct {
    int64_t length, size, stride, padding;
    int64_t positions; /* (length + 2 padding - size) / stride + 1 */
} fs_slide;

typedef struct {
    int64_t batch, channels;
    fs_slide down, across;
} fs_windows;

/* Window positions run over (batch, down, across). Each gets a row of the pixels under it, with zeros for padding. */
void fs_unfold(const fs_windows *windows, const float *x, int64_t first_position, int64_t count, float *rows);
void fs_fold(const fs_windows *windows, const float *rows, float *x);    /* adds up each pixel's entries in all rows */
void fs_max_pool(const fs_windows *windows, const float *x, float *out); /* out is (positions, channels) */

/* ---- Embedding ---- */

/* N bags, each of `size` rows of an embedding matrix. */
typedef struct {
    int64_t count, size, width, matrix_rows;
    fs_rows matrix;     /* (V, width) */
    const int64_t *ids; /* (N, size) */
} fs_bags;

/* Below, x and out are (N, width), and weights and dots are (N, size). */

void fs_gather(const fs_bags *bags, fs_rows out);                         /* size is 1 */
void fs_bag_sums(const fs_bags *bags, const float *weights, fs_rows out); /* each bag's weighted sum */
void fs_bag_dots(const fs_bags *bags, fs_rows x, float *dots);            /* x[n] . each row of bag n */

/* Zeroes the matrix unless `accumulate`, then adds weights[n, k] * x[n] to row ids[n, k], in order. NULL weights mean
 * all ones. */
void fs_scatter(const fs_bags *bags, const float *weights, fs_rows x, bool accumulate);

/* The same without `accumulate`, for a matrix that is already zero outside its `stale` rows. */
void fs_sparse_scatter(const fs_bags *bags, const float *weights, fs_rows x, const int64_t *stale, int64_t stale_count);

/* Computes each bag's summed sigmoid cross-entropy of those dots, where the first `positives` have label 1 and
 * the rest 0. losses is (N), and ddots is its gradient. */
void fs_sampled_loss(const fs_bags *bags, fs_rows x, int64_t positives, float *ddots, double *losses);

/* ---- Activations ---- */

/* Names the elementwise functions, numbered from 0. Returns NULL past the end. */
const char *fs_function_name(int index);

/* out = function(x) * factors. Every array is (rows, cols). */
typedef struct {
    int function;
    int64_t rows, cols;
    fs_rows x;
    fs_rows factors; /* or data NULL, for ones */
} fs_elementwise;

void fs_activate(const fs_elementwise *problem, fs_rows out);
/* dfactors is unused without factors. */
void fs_activate_backward(const fs_elementwise *problem, fs_rows dout, fs_rows dx, fs_rows dfactors);

void fs_sigmoid(const float *x, int64_t count, float *out);
void fs_softmax(fs_rows x, int64_t rows, int64_t cols, fs_rows out);

/* Finds each row's `count` largest log-probabilities, in descending order, and their ids. Both outputs are (rows,
 * count), and 1 <= count <= classes. */
void fs_likeliest(fs_rows logits, int64_t rows, int64_t classes, int64_t count, float *log_probs, int64_t *ids);

typedef struct {
    int64_t rows, width, classes;
    fs_rows x;         /* (R, D) */
    fs_matrix weights; /* (D, V) */
    const float *bias; /* (V) */
} fs_output_layer;

enum { FS_MOST_RANKED = 120 };

/* The same for the logits x W + b, with count <= FS_MOST_RANKED too. */
fs_status fs_likeliest_outputs(const fs_output_layer *layer, int64_t count, float *log_probs, int64_t *ids);

/* ---- Softmax cross-entropy ---- */

typedef struct {
    float max, sum; /* softmax(x) = exp(x - max) / sum */
} fs_softmax_stats;

typedef struct {
    int64_t rows, classes;
    fs_rows logits;        /* (R, V) */
    const int64_t *labels; /* (R); a negative label ignores the row */
    float smoothing;
    fs_softmax_stats *stats; /* (R): written by forward, read by backward */
} fs_loss;

/* losses is (R). */
void fs_loss_forward(const fs_loss *loss, double *losses);

/* gradient (R, V) = weight * d losses / d logits */
void fs_loss_backward(const fs_loss *loss, float weight, fs_rows gradient);

/* Runs both passes on each row while it is in cache. The gradient overwrites the logits, and stats is unused. */
void fs_loss_in_place(const fs_loss *loss, double *losses);

/* ---- The same loss of x W + b for a narrow x, a tile of classes at a time ---- */

enum { FS_CLASS_TILE = 256 };

typedef struct {
    int64_t rows, width, classes;
    fs_rows x;             /* (R, D) */
    fs_matrix weights;     /* (D, V); one of its strides is 1 */
    const int64_t *labels; /* (R); none is ignored */
    float smoothing;
    /* Written by forward, read by backward. The softmax is exps times factors. */
    float *exps;    /* (tiles, R, FS_CLASS_TILE) */
    float *factors; /* (tiles, R) */
} fs_tiled_loss;

/* bias is (V) or NULL. */
fs_status fs_tiled_loss_forward(const fs_tiled_loss *loss, const float *bias, double *losses);

/* The gradients of weight * sum(losses). dx is overwritten; dweights and dbias may be added to, and
 * either may be NULL. */
fs_status fs_tiled_loss_backward(const fs_tiled_loss *loss, float weight, bool accumulate, fs_rows dx,
                                 fs_matrix dweights, float *dbias);

/* ---- Recurrence: the part of a recurrent layer that cannot be hoisted out of the time loop ---- */

typedef enum { FS_CELL_TANH, FS_CELL_LSTM, FS_CELL_GRU, FS_CELL_KINDS } fs_cell;

typedef struct {
    fs_cell cell;
    int64_t batch, steps, width;
    fs_matrix weights; /* (H, G H); one of its strides is 1 */
    float *gates;      /* (N, T, G H): x Wx + b going into forward, the activated gates after it */
    /* (N, T, H), written by forward and read by backward. */
    float *h_before; /* the h that each step started from */
    float *memory;   /* the c that each LSTM step started from; the GRU's r h; NULL for tanh */
} fs_recurrence;

/* Each is (N, H). c is NULL unless the cell is an LSTM. */
typedef struct {
    float *h, *c;
} fs_state;

int fs_cell_gates(fs_cell cell);

/* hs is (N, T, H). A NULL in `first` means zeros. */
fs_status fs_recurrence_forward(const fs_recurrence *recurrence, fs_state first, float *hs, fs_state last);

/* dhs is (N, T, H), dc_last (N, H) or NULL, and dgates (N, T, G H), before the activations. */
fs_status fs_recurrence_backward(const fs_recurrence *recurrence, const float *dhs, const float *dc_last, float *dgates,
                                 fs_state dfirst);

/* ---- Dropout ---- */

/* Element (row, col) is kept if 24 bits hashed from (key, row, col) are at least the threshold. */
typedef struct {
    uint64_t key;
    uint32_t threshold; /* 0 keeps everything */
    float scale;        /* multiplies the elements that are kept */
} fs_dropout;

void fs_apply_dropout(const fs_dropout *dropout, fs_rows x, int64_t rows, int64_t cols, fs_rows out);

/* ---- total = x + dropout(branch); out = gamma * normal + beta, where normal is total at mean 0 and variance 1 ---- */

typedef struct {
    int64_t rows, width;
    fs_dropout dropout;
    const float *gamma; /* (width); or NULL, for the total alone */
    const float *beta;  /* (width) or NULL */
    float epsilon;
    bool centred; /* if not, the mean is taken to be 0 */
    /* (rows, width) and (rows): written by forward, read by backward. Both may be NULL if there will be no backward. */
    float *normal, *scales;
} fs_add_norm;

/* branch, total and their gradients may have data NULL, and dgamma and dbeta may be NULL. There is no total
 * without a branch. */
void fs_add_norm_forward(const fs_add_norm *norm, fs_rows x, fs_rows branch, fs_rows total, fs_rows out);
fs_status fs_add_norm_backward(const fs_add_norm *norm, fs_rows dout, fs_rows dtotal, fs_rows dx, fs_rows dbranch,
                               float *dgamma, float *dbeta);

/* ---- RoPE: each head's halves (a, b) become (a cos - b sin, b cos + a sin) ---- */

typedef struct {
    int64_t rows, heads, half_width;
    fs_rows cos_sin;          /* (P, 2 half_width): cosines, then sines */
    const int64_t *positions; /* (R): rows of cos_sin */
    bool inverse;             /* negates the sines */
} fs_rotation;

/* x and out are (R, heads 2 half_width). out may be x. */
void fs_rotate(const fs_rotation *rotation, fs_rows x, fs_rows out);

/* ---- Attention: dropout(softmax(scale * q k^T + bias + distance bias, over visible keys)) v ---- */

/* A key delta positions after its query adds table[head][reach - 1 + delta] to the score. A sequence's last query is
 * aligned with its last key, and it has at most `reach` queries and `reach` keys. */
typedef struct {
    fs_rows table; /* (heads, 2 reach - 1), or data NULL */
    int64_t reach;
} fs_distance_bias;

/* Element (n, h, t, j) is data[n * batch + h * head + t * row + j]. */
typedef struct {
    float *data;
    int64_t batch, head, row;
} fs_heads;

typedef struct {
    const uint8_t *data; /* non-zero = may attend */
    int64_t batch, head, row, col;
} fs_mask;

typedef struct {
    int64_t batch, heads, queries, keys, key_width, value_width;
    int64_t key_heads; /* divides heads; query head h reads key head h / (heads / key_heads) */
    fs_heads q;        /* (N, heads, queries, key_width) */
    fs_heads k, v;     /* (N, key_heads, keys, key_width or value_width) */
    fs_heads bias;     /* (N, heads, queries, keys), or data NULL */
    fs_mask mask;      /* likewise */
    fs_distance_bias distance_bias;
    /* Sequences packed end to end: queries query_offsets[s] up to query_offsets[s + 1] see only
     * the same range of key_offsets. Both rise from 0 to their total; an unpacked input is one sequence. */
    int64_t sequences;
    const int64_t *query_offsets, *key_offsets;
    float scale;
    bool causal;    /* each sequence's last query is aligned with its last key */
    int64_t window; /* aligned likewise, a query sees only keys less than this far away; 0 for no limit */
    fs_dropout dropout;
    /* (N, heads, queries, saved_width), written by forward. The width is FS_ATTENTION_STATS, plus value_width or more.
     * If a sequence has at most FS_KEY_TILE keys and the width has room for each, backward saves one matmul. */
    float *saved;
    int64_t saved_width;
} fs_attention;

enum { FS_ATTENTION_STATS = 2, FS_KEY_TILE = 128 };

typedef struct {
    fs_heads dout, dq, dk, dv; /* dv may be dk, which then gets the sum */
    fs_heads dbias;            /* zeros on entry, or data NULL */
    fs_rows ddistance_bias;    /* likewise */
} fs_attention_grads;

fs_status fs_attention_forward(const fs_attention *attention, fs_heads out);
fs_status fs_attention_backward(const fs_attention *attention, const fs_attention_grads *grads);

/* The softmax before dropout. weights is (N, heads, queries, keys), zeros on entry. */
fs_status fs_attention_weights(const fs_attention *attention, fs_heads weights);

/* A KV cache (2 key_heads, V, width) has the heads of the keys, and then those of the values. A slot of one head is at
 * data[h * head + slot * row]. In bfloat16 the width is even, and word p holds elements p and p + width / 2. */
typedef struct {
    float *data;
    int64_t head, row;
    int64_t key_heads, width;
    bool bfloat16;
} fs_kv_cache;

/* Writes each row of kv (R, 2 key_heads width) to its slot. The slots are distinct. */
void fs_store_in_cache(const fs_kv_cache *cache, const int64_t *slots, fs_rows kv, int64_t rows);
/* The reverse: fills each row of kv from its slot. The slots may repeat. */
void fs_read_from_cache(const fs_kv_cache *cache, const int64_t *slots, fs_rows kv, int64_t rows);

/* Attention of one query for each row and head, over the slots of a KV cache. */
typedef struct {
    int64_t rows, heads, steps;
    fs_rows q; /* (R, heads width) */
    fs_kv_cache cache;
    const int64_t *slots; /* (R, steps), up to the first that is negative */
    float scale;
    fs_distance_bias distance_bias; /* its reach is at least `steps` */
} fs_cached_attention;

fs_status fs_attend_to_cache(const fs_cached_attention *attention, fs_rows out); /* out is like q */

/* ---- Updates, on lists of flat arrays ---- */

typedef struct {
    float lr;                     /* the learning rate, with the bias correction folded in */
    float mean_gain, square_gain; /* 1 - beta1, 1 - beta2 */
    float epsilon;
    float kept; /* the fraction of the param that weight decay leaves */
} fs_adam;

/* velocity = momentum * velocity - lr * grad; param += velocity_gain * velocity + grad_gain * grad */
typedef struct {
    float lr, momentum, velocity_gain, grad_gain;
} fs_momentum;

/* square = decay * square + gain * grad^2; param -= lr * grad / (sqrt(square) + epsilon) */
typedef struct {
    float lr, decay, gain, epsilon;
} fs_rms;

typedef enum { FS_DECAY, FS_DESCENT, FS_MOMENTUM, FS_RMS, FS_ADAM } fs_rule_kind;

/* The param is first multiplied by `kept`. first, second and third are the fields after lr in the rule's own struct. */
typedef struct {
    fs_rule_kind kind;
    float kept, lr, first, second, third;
} fs_rule;

typedef struct {
    fs_rule rule;
    float *param, *mean, *square; /* as many as the rule needs, of `count` floats each */
    const float *grad;
    int64_t count;
    const int64_t *rows; /* or NULL for all: the distinct rows, each `width` long, that the step updates */
    int64_t row_count, width;
    int64_t first_chunk; /* set by the functions below */
} fs_weight;

void fs_update(fs_weight *weights, int64_t count);                    /* as if one by one, even if two params overlap */
fs_status fs_norms(fs_weight *weights, int64_t count, double *norms); /* norms of whole params, without overflow */

/* ---- Tiny arrays of float64, C-ordered: x (R, D), W (D, H), b (H,) or NULL, and logits (R, V) ---- */

void fs_doubles_affine(const double *x, const double *W, const double *b, double *y, int64_t R, int64_t D, int64_t H);
void fs_doubles_affine_backward(const double *x, const double *W, const double *dy, double *dx, double *dW, double *db,
                                int64_t R, int64_t D, int64_t H);
void fs_doubles_sigmoid(const double *x, double *y, int64_t count);
/* Returns the mean cross-entropy of the rows whose label is not -1, and writes its gradient to `slopes`. */
double fs_doubles_loss(const double *logits, const int64_t *labels, double *slopes, int64_t R, int64_t V);
void fs_doubles_descend(double *param, const double *grad, double kept, double lr, int64_t count);

#endif
