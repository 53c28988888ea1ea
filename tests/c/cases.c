/* Every op of the C API on seeded input, for builds that cannot run Python's tests.
 *
 *     cases record FILE    writes the results of the widest instruction set
 *     cases check FILE     holds those of every instruction set against them
 *
 * Record on a build that passes tests/backends, which holds the same kernels against float64. Both
 * also require the same bits from one thread as from three. bfloat16 is left to tests/backends.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fastseq.h"

enum { MOST_RESULTS = 16 << 20, MOST_ARRAYS = 64, MOST_SIZES = 5 };
static const double TOLERANCE = 2e-5; /* of an array's largest value, or of 1 */

static struct {
    uint32_t random;
    void *arrays[MOST_ARRAYS];
    int array_count, result_count;
    int64_t ends[MOST_ARRAYS];
    float results[MOST_RESULTS];
} run;

static const char *current_case = "setting up";

static void require(bool holds, const char *complaint) {
    if (holds) return;
    printf("FAILED in %s: %s\n", current_case, complaint);
    exit(1);
}

static void succeed(fs_status status) { require(status == FS_OK, "out of memory"); }
static uint32_t draw(void) { return (run.random = run.random * 1664525u + 1013904223u) >> 8; }

/* Exactly as large as asked, so that a sanitizer sees an overrun. */
static void *zeros(int64_t count, size_t size) {
    require(run.array_count < MOST_ARRAYS, "too many arrays");
    void *array = run.arrays[run.array_count++] = calloc((size_t)count, size);
    require(array != NULL, "out of memory");
    return array;
}

static float *floats(int64_t count, float scale) {
    float *x = zeros(count, sizeof *x);
    for (int64_t i = 0; i < count; i++) x[i] = scale * ((float)draw() / 0x1p23f - 1);
    return x;
}

static int64_t *ids(int64_t count, int64_t end) {
    int64_t *x = zeros(count, sizeof *x);
    for (int64_t i = 0; i < count; i++) x[i] = draw() % end;
    return x;
}

static fs_rows rows(int64_t count, int64_t width) { return (fs_rows){floats(count * width, 1), width}; }

static fs_matrix matrix(int64_t count, int64_t width, bool transposed) {
    float *data = floats(count * width, 1 / sqrtf((float)count));
    return transposed ? (fs_matrix){data, 1, count} : (fs_matrix){data, width, 1};
}

static int64_t result_floats(void) { return run.result_count ? run.ends[run.result_count - 1] : 0; }

static void report(const float *x, int64_t count) {
    const int64_t start = result_floats();
    require(run.result_count < MOST_ARRAYS && start + count <= MOST_RESULTS, "too many results");
    memcpy(run.results + start, x, (size_t)count * sizeof *x);
    run.ends[run.result_count++] = start + count;
}

static void report_doubles(const double *x, int64_t count) {
    float *narrowed = zeros(count, sizeof *narrowed);
    for (int64_t i = 0; i < count; i++) narrowed[i] = (float)x[i];
    report(narrowed, count);
}

/* ---- The cases. Each takes its sizes from the table below. ---- */

static void matmul(const int64_t *sizes) {
    const int64_t R = sizes[0], D = sizes[1], H = sizes[2];
    for (int variant = 0; variant < 4; variant++) {
        fs_matmul_args p = {.rows = R, .cols = H, .depth = D, .alpha = 0.5f, .accumulate = variant == 3};
        p.a = matrix(R, D, variant & 1), p.b = matrix(D, H, variant & 2), p.c = rows(R, H);
        if (variant == 1) p.b_sums = floats(H, 1);
        if (variant % 2 == 0)
            p.bias = floats(H, 1), p.epilogue = (fs_epilogue){sizes[3], false, rows(R, H), rows(R, H)};
        succeed(fs_matmul(&p));
        report(p.c.data, R * H);
        if (p.b_sums) report(p.b_sums, H);
        if (p.epilogue.activation) report(p.epilogue.slopes.data, R * H);
        if (variant) continue;
        p.epilogue.slopes.data = NULL;
        succeed(fs_matmul(&p)), report(p.c.data, R * H);
        float *strips = zeros((H + fs_strip_width() - 1) / fs_strip_width() * fs_strip_width() * D, sizeof *strips);
        fs_pack(p.b, D, H, strips);
        p.packed_b = strips;
        succeed(fs_matmul(&p)), report(p.c.data, R * H);
    }
}

static void quantized_matmul(const int64_t *sizes) {
    static const int8_t levels[16] = {-128, -90, -70, -50, -40, -20, -9, -1, 0, 7, 20, 33, 50, 80, 100, 127};
    const int64_t R = sizes[0], D = sizes[1], H = sizes[2] * FS_STRIP;
    fs_quantized b = {.bits = (int)sizes[3], .depth = D, .strips = sizes[2], .levels = levels};
    const int64_t group = b.bits == 4 ? FS_GROUP_OF_4_BITS : FS_GROUP_OF_8_BITS;
    b.groups = (D + group - 1) / group;
    const int64_t words = b.groups * group * b.bits / 32 * H;
    uint32_t *codes = zeros(words, sizeof *codes);
    for (int64_t i = 0; i < words; i++) codes[i] = draw() << 16;
    for (int64_t i = 0; i < words; i++) codes[i] |= draw() & 0xffff;
    b.codes = codes, b.scales = floats(b.groups * H, 0.002f);
    fs_quantized_matmul_args p = {.rows = R, .b = b, .epilogue = {.activation = FS_GELU}};
    p.a = rows(R, D), p.c = rows(R, H), p.bias = floats(H, 1);
    succeed(fs_matmul_quantized(&p)), report(p.c.data, R * H);
    const fs_rows matrix_of_floats = rows(D, H);
    succeed(fs_dequantize(&b, matrix_of_floats)), report(matrix_of_floats.data, D * H);

    fs_transpose_args t = {.matrix = b, .first = R % FS_STRIP, .cols = H - R % FS_STRIP};
    fs_quantized transposed = {.bits = 8, .depth = t.cols, .strips = (D + FS_STRIP - 1) / FS_STRIP, .levels = levels};
    transposed.groups = (t.cols + FS_GROUP_OF_8_BITS - 1) / FS_GROUP_OF_8_BITS;
    const int64_t width = transposed.strips * FS_STRIP;
    transposed.codes = t.codes = zeros(transposed.groups * width * FS_GROUP_OF_8_BITS / 4, sizeof *t.codes);
    transposed.scales = t.scales = floats(transposed.groups * width, 1);
    succeed(fs_transpose_quantized(&t));
    fs_quantized_matmul_args backward = {.rows = R, .b = transposed};
    backward.a = rows(R, t.cols), backward.c = rows(R, width);
    succeed(fs_matmul_quantized(&backward)), report(backward.c.data, R * width);
}

static void bfloat16_matmul(const int64_t *sizes) {
    const int64_t R = sizes[0], D = sizes[1], H = sizes[2] * FS_STRIP, lines = fs_bfloat16_lines(D);
    uint32_t *words = zeros(lines * H, sizeof *words);
    succeed(fs_round_to_bfloat16(matrix(D, H - 3, R % 2), D, H - 3, words));
    fs_matmul_args p = {.rows = R, .cols = H, .depth = D, .alpha = 0.1f, .epilogue = {.activation = FS_GELU}};
    p.a = matrix(R, D, false), p.c = rows(R, H), p.bias = floats(H, 1);
    p.bfloat16_b = (fs_bfloat16){.words = words, .lines = lines};
    succeed(fs_matmul(&p)), report(p.c.data, R * H);

    p = (fs_matmul_args){.rows = R, .cols = D, .depth = H - 3, .alpha = 0.1f};
    p.a = matrix(R, H - 3, false), p.c = rows(R, D);
    p.bfloat16_b = (fs_bfloat16){.words = words, .lines = lines, .transposed = true};
    succeed(fs_matmul(&p)), report(p.c.data, R * D);
}

static void bags(const int64_t *sizes) {
    const int64_t N = sizes[0], K = sizes[1], D = sizes[2], V = sizes[3];
    fs_bags b = {.count = N, .size = K, .width = D, .matrix_rows = V};
    b.matrix = rows(V, D), b.ids = ids(N * K, V);
    const fs_rows x = rows(N, D);
    float *weights = floats(N * K, 1);
    double *losses = zeros(N, sizeof *losses);
    fs_bag_dots(&b, x, weights), report(weights, N * K);
    fs_sampled_loss(&b, x, 1, weights, losses), report(weights, N * K), report_doubles(losses, N);
    fs_bag_sums(&b, weights, x), report(x.data, N * D);
    fs_scatter(&b, weights, x, false), report(b.matrix.data, V * D);
    fs_sparse_scatter(&b, weights, x, b.ids, N * K / 2), report(b.matrix.data, V * D);
    b.size = 1;
    fs_gather(&b, x), report(x.data, N * D);
}

static void activations(const int64_t *sizes) {
    const int64_t R = sizes[0], V = sizes[1];
    const fs_rows x = {floats(R * V, 20), V}, out = rows(R, V);
    const fs_dropout dropout = {0x123456789abcdefu, 1 << 22, 2};
    fs_sigmoid(x.data, R * V, out.data), report(out.data, R * V);
    fs_softmax(x, R, V, out), report(out.data, R * V);
    fs_apply_dropout(&dropout, x, R, V, out), report(out.data, R * V);
    fs_likeliest(x, R, V, 3, out.data, zeros(3 * R, sizeof(int64_t))), report(out.data, 3 * R);
}

/* Every function, so that a new one needs no case of its own. */
static void elementwise(const int64_t *sizes) {
    const int64_t R = sizes[0], F = sizes[1];
    fs_elementwise e = {.rows = R, .cols = F, .x = {floats(R * F, 6), F}};
    if (sizes[2]) e.factors = rows(R, F);
    const fs_rows dout = rows(R, F);
    float *results = floats(3 * R * F, 0);
    const fs_rows out = {results, 3 * F}, dx = {results + F, 3 * F}, dfactors = {results + 2 * F, 3 * F};
    for (; fs_function_name(e.function); e.function++) {
        fs_activate(&e, out);
        fs_activate_backward(&e, dout, dx, dfactors);
        report(results, 3 * R * F);
    }
}

static void windows(const int64_t *sizes) {
    const int64_t length = sizes[0], size = sizes[2], stride = sizes[3], padding = size / 2;
    const fs_slide slide = {length, size, stride, padding, (length + 2 * padding - size) / stride + 1};
    const fs_windows w = {2, sizes[1], slide, slide};
    const int64_t pixels = 2 * length * length * w.channels, positions = 2 * slide.positions * slide.positions;
    const int64_t unfolded = positions * size * size * w.channels;
    float *x = floats(pixels, 1), *all = floats(unfolded, 1), *out = floats(positions * w.channels, 1);
    fs_max_pool(&w, x, out), report(out, positions * w.channels);
    fs_unfold(&w, x, 0, positions, all), report(all, unfolded);
    fs_fold(&w, all, x), report(x, pixels);
}

static void rotation(const int64_t *sizes) {
    const int64_t R = sizes[0], D = sizes[1] * 2 * sizes[2];
    fs_rotation r = {.rows = R, .heads = sizes[1], .half_width = sizes[2]};
    r.cos_sin = rows(9, 2 * r.half_width), r.positions = ids(R, 9);
    const fs_rows x = rows(R, D), out = rows(R, D);
    fs_rotate(&r, x, out), report(out.data, R * D);
    r.inverse = true;
    fs_rotate(&r, x, x), report(x.data, R * D);
}

static void likeliest_outputs(const int64_t *sizes) {
    const int64_t R = sizes[0], D = sizes[1], V = sizes[2];
    const fs_output_layer layer = {R, D, V, rows(R, D), matrix(D, V, true), floats(V, 1)};
    float *log_probs = floats(3 * R, 0);
    succeed(fs_likeliest_outputs(&layer, 3, log_probs, zeros(3 * R, sizeof(int64_t)))), report(log_probs, 3 * R);
}

static void loss(const int64_t *sizes) {
    const int64_t R = sizes[0], V = sizes[1];
    fs_loss l = {.rows = R, .classes = V, .smoothing = 0.1f, .stats = zeros(R, sizeof(fs_softmax_stats))};
    l.logits = (fs_rows){floats(R * V, 8), V}, l.labels = ids(R, V);
    const fs_rows gradient = rows(R, V);
    double *losses = zeros(R, sizeof *losses);
    fs_loss_forward(&l, losses), report_doubles(losses, R);
    fs_loss_backward(&l, 2, gradient), report(gradient.data, R * V);
    fs_loss_in_place(&l, losses), report_doubles(losses, R), report(l.logits.data, R * V);
}

static void tiled_loss(const int64_t *sizes) {
    const int64_t R = sizes[0], D = sizes[1], V = sizes[2], tiles = (V + FS_CLASS_TILE - 1) / FS_CLASS_TILE;
    fs_tiled_loss l = {.rows = R, .width = D, .classes = V, .smoothing = 0.1f};
    l.x = rows(R, D), l.weights = matrix(D, V, sizes[3]), l.labels = ids(R, V);
    l.exps = zeros(tiles * R * FS_CLASS_TILE, sizeof(float)), l.factors = zeros(tiles * R, sizeof(float));
    const fs_rows dx = rows(R, D);
    const fs_matrix dweights = matrix(D, V, sizes[3]);
    float *bias = floats(V, 1);
    double *losses = zeros(R, sizeof *losses);
    succeed(fs_tiled_loss_forward(&l, bias, losses));
    succeed(fs_tiled_loss_backward(&l, 2, false, dx, dweights, bias));
    report_doubles(losses, R), report(dx.data, R * D), report(dweights.data, D * V), report(bias, V);
    succeed(fs_tiled_loss_forward(&l, NULL, losses)), report_doubles(losses, R);
    succeed(fs_tiled_loss_backward(&l, 2, false, dx, dweights, NULL)), report(dweights.data, D * V);
    succeed(fs_tiled_loss_backward(&l, 2, false, dx, (fs_matrix){0}, bias)), report(bias, V);
    succeed(fs_tiled_loss_backward(&l, 2, false, dx, (fs_matrix){0}, NULL)), report(dx.data, R * D);
}

static void recurrence(const int64_t *sizes) {
    const fs_cell cell = (fs_cell)sizes[3];
    const int64_t N = sizes[0], T = sizes[1], H = sizes[2], G = fs_cell_gates(cell);
    fs_recurrence r = {.cell = cell, .batch = N, .steps = T, .width = H};
    r.weights = matrix(H, G * H, false), r.gates = floats(N * T * G * H, 1), r.h_before = floats(N * T * H, 0);
    r.memory = cell == FS_CELL_TANH ? NULL : floats(N * T * H, 0);
    fs_state states[2];
    for (int i = 0; i < 2; i++)
        states[i].h = floats(N * H, 1), states[i].c = cell == FS_CELL_LSTM ? floats(N * H, 1) : NULL;
    float *hs = floats(N * T * H, 0), *dgates = floats(N * T * G * H, 0);
    succeed(fs_recurrence_forward(&r, states[0], hs, states[1]));
    report(hs, N * T * H), report(states[1].h, N * H);
    succeed(fs_recurrence_backward(&r, floats(N * T * H, 1), NULL, dgates, states[0]));
    report(dgates, N * T * G * H), report(states[0].h, N * H);
}

static void norm(const int64_t *sizes) {
    const int64_t R = sizes[0], D = sizes[1];
    fs_add_norm n = {.rows = R, .width = D, .dropout = {7, 1 << 22, 2}, .epsilon = 1e-5f, .centred = sizes[2]};
    n.gamma = floats(D, 1), n.beta = floats(D, 1), n.normal = floats(R * D, 0), n.scales = floats(R, 0);
    const fs_rows x = rows(R, D), branch = rows(R, D), total = rows(R, D), out = rows(R, D);
    float *dgamma = floats(D, 0), *dbeta = floats(D, 0);
    fs_add_norm_forward(&n, x, branch, total, out), report(total.data, R * D), report(out.data, R * D);
    succeed(fs_add_norm_backward(&n, out, total, x, branch, dgamma, dbeta));
    report(x.data, R * D), report(branch.data, R * D), report(dgamma, D), report(dbeta, D);
    succeed(fs_add_norm_backward(&n, out, total, x, branch, NULL, NULL)), report(x.data, R * D);
    n.beta = n.normal = n.scales = NULL;
    fs_add_norm_forward(&n, x, branch, (fs_rows){0}, out), report(out.data, R * D);
}

enum { HEADS = 3 };
static fs_heads heads(int64_t count, int64_t width, float scale) {
    return (fs_heads){floats(HEADS * count * width, scale), 0, count * width, width};
}

static void attention(const int64_t *sizes) {
    const int64_t Q = sizes[0], K = sizes[1], D = sizes[2], query_offsets[] = {0, Q}, key_offsets[] = {0, K};
    const int64_t reach = Q > K ? Q : K, distances = 2 * reach - 1;
    fs_attention a = {.batch = 1, .heads = HEADS, .queries = Q, .keys = K, .key_width = D, .value_width = D};
    a.sequences = 1, a.query_offsets = query_offsets, a.key_offsets = key_offsets, a.scale = 0.3f, a.causal = true;
    a.key_heads = sizes[4], a.window = Q % 2 ? K / 3 : 0;
    a.q = heads(Q, D, 1), a.k = heads(K, D, 1), a.v = heads(K, D, 1);
    a.saved_width = FS_ATTENTION_STATS + (K <= FS_KEY_TILE && K > D ? K : D);
    a.saved = floats(HEADS * Q * a.saved_width, 0);
    fs_attention_grads grads = {.dq = heads(Q, D, 0), .dk = heads(K, D, 0), .dv = heads(K, D, 0)};
    grads.dout = heads(Q, D, 1);
    if (sizes[3]) {
        uint8_t *mask = zeros(Q * K, 1);
        for (int64_t i = 0; i < Q * K; i++) mask[i] = draw() % 5 > 0;
        a.mask = (fs_mask){mask, 0, 0, K, 1}, a.dropout = (fs_dropout){9, 1 << 22, 2};
        a.bias = heads(Q, K, 1), grads.dbias = heads(Q, K, 0);
        a.distance_bias = (fs_distance_bias){rows(HEADS, distances), reach};
        grads.ddistance_bias = (fs_rows){floats(HEADS * distances, 0), distances};
    }
    const fs_heads out = heads(Q, D, 0), weights = heads(Q, K, 0);
    succeed(fs_attention_forward(&a, out)), report(out.data, HEADS * Q * D);
    succeed(fs_attention_weights(&a, weights)), report(weights.data, HEADS * Q * K);
    succeed(fs_attention_backward(&a, &grads));
    report(grads.dq.data, HEADS * Q * D), report(grads.dk.data, HEADS * K * D), report(grads.dv.data, HEADS * K * D);
    if (sizes[3]) report(grads.dbias.data, HEADS * Q * K), report(grads.ddistance_bias.data, HEADS * distances);
}

static void cached_attention(const int64_t *sizes) {
    const int64_t R = sizes[0], S = sizes[1], D = HEADS * sizes[2];
    int64_t *slots = ids(R * S, 50);
    slots[R * S - 1] = -1;
    fs_cached_attention a = {.rows = R, .heads = HEADS, .steps = S, .slots = slots, .scale = 0.3f};
    const int64_t key_heads = sizes[3], width = sizes[2], words = sizes[4] ? width / 2 : width;
    a.cache = (fs_kv_cache){floats(2 * key_heads * 50 * words, 0), 50 * words, words, key_heads, width, sizes[4]};
    int64_t every_slot[50];
    for (int64_t i = 0; i < 50; i++) every_slot[i] = 49 - i;
    fs_store_in_cache(&a.cache, every_slot, rows(50, 2 * key_heads * width), 50);
    const fs_rows stored = rows(50, 2 * key_heads * width);
    fs_read_from_cache(&a.cache, every_slot, stored, 50), report(stored.data, 50 * 2 * key_heads * width);
    a.q = rows(R, D);
    const fs_rows out = rows(R, D);
    succeed(fs_attend_to_cache(&a, out)), report(out.data, R * D);
    a.distance_bias = (fs_distance_bias){rows(HEADS, 2 * S - 1), S};
    succeed(fs_attend_to_cache(&a, out)), report(out.data, R * D);
}

static void updates(const int64_t *sizes) {
    const int64_t count = sizes[0];
    float *param = floats(count, 1), *grad = floats(count, 1), *mean = floats(count, 0), *square = floats(count, 0);
    const int64_t cut = count / 3, chosen[] = {0, 2};
    fs_weight parts[] = {
        {.param = param,
         .grad = grad,
         .mean = mean,
         .square = square,
         .count = cut,
         .rows = chosen,
         .row_count = 2,
         .width = cut / 3},
        {.param = param + cut, .grad = grad + cut, .mean = mean + cut, .square = square + cut, .count = count - cut},
    };
    const fs_rule rules[] = {{FS_ADAM, 0.99f, 0.1f, 0.1f, 0.01f, 1e-3f},
                             {FS_RMS, 1, 0.1f, 0.9f, 0.1f, 1e-3f},
                             {FS_MOMENTUM, 0.9f, 0.1f, 0.9f, 1, 0.5f},
                             {FS_DESCENT, 1, 0.5f, 0, 0, 0},
                             {FS_DECAY, 3, 0, 0, 0, 0}};
    for (int i = 0; i < 5; i++) {
        parts[0].rule = parts[1].rule = rules[i];
        if (rules[i].kind == FS_RMS) parts[0].mean = square, parts[1].mean = square + cut;
        fs_update(parts, 2);
    }
    parts[0] = parts[1]; /* a tie */
    fs_update(parts, 2);
    double norms[2];
    succeed(fs_norms(parts, 2, norms));
    report(param, count), report(mean, count), report(square, count), report_doubles(norms, 2);
}

static void doubles(const int64_t *sizes) {
    const double x[] = {1, -2, 0.5, 3, 0, -1}, W[] = {0.3, -0.1, 0.2, 0.7, -0.4, 0.6}, b[] = {0.1, 0.2, 0.3};
    const int64_t labels[] = {2, -1, 0}, R = sizes[0];
    double y[9], slopes[9], dx[6], dW[6], db[3];
    fs_doubles_affine(x, W, b, y, R, 2, 3);
    const double loss = fs_doubles_loss(y, labels, slopes, R, 3);
    fs_doubles_affine_backward(x, W, slopes, dx, dW, db, R, 2, 3);
    fs_doubles_descend(dW, W, 0.9, 0.1, 6);
    fs_doubles_sigmoid(dx, y, 2 * R);
    report_doubles(&loss, 1), report_doubles(y, 2 * R), report_doubles(dW, 6), report_doubles(db, 3);
}

#define CASE(body, ...)                                   \
    {                                                     \
        #body "(" #__VA_ARGS__ ")", body, { __VA_ARGS__ } \
    }
static const struct {
    const char *name;
    void (*body)(const int64_t *sizes);
    int64_t sizes[MOST_SIZES];
} CASES[] = {
    CASE(matmul, 1, 1, 1, FS_NO_ACTIVATION),
    CASE(matmul, 1, 700, 601, FS_GELU),
    CASE(matmul, 5, 33, 67, FS_RELU),
    CASE(matmul, 70, 801, 131, FS_GELU_TANH),
    CASE(matmul, 13, 2100, 9, FS_NO_ACTIVATION),
    CASE(matmul, 19, 30, 1031, FS_SWISH),
    CASE(bags, 3, 1, 1, 2),
    CASE(bags, 200, 6, 101, 300),
    CASE(activations, 2, 3),
    CASE(activations, 60, 1001),
    CASE(elementwise, 2, 3, true),
    CASE(elementwise, 1, 70001, false),
    CASE(elementwise, 300, 131, true),
    CASE(rotation, 2, 1, 1),
    CASE(rotation, 900, 5, 19),
    CASE(likeliest_outputs, 1, 2, 3),
    CASE(likeliest_outputs, 131, 19, 1501),
    CASE(loss, 3, 1),
    CASE(loss, 50, 1003),
    CASE(tiled_loss, 70, 19, 2100, false),
    CASE(tiled_loss, 203, 33, 1300, true),
    CASE(recurrence, 1, 1, 5, FS_CELL_LSTM),
    CASE(recurrence, 20, 9, 35, FS_CELL_TANH),
    CASE(recurrence, 20, 5, 67, FS_CELL_GRU),
    CASE(recurrence, 7, 3, 301, FS_CELL_LSTM),
    CASE(norm, 2, 3, true),
    CASE(norm, 300, 131, true),
    CASE(norm, 300, 131, false),
    CASE(attention, 1, 140, 17, false, HEADS),
    CASE(attention, 5, 3, 1, true, HEADS),
    CASE(attention, 70, 101, 9, true, HEADS),
    CASE(attention, 150, 203, 33, true, HEADS),
    CASE(attention, 260, 260, 16, false, HEADS),
    CASE(attention, 1, 140, 17, true, 1),
    CASE(attention, 260, 260, 16, true, 1),
    CASE(cached_attention, 2, 1, 3, HEADS),
    CASE(cached_attention, 100, 21, 35, HEADS),
    CASE(cached_attention, 100, 21, 35, 1),
    CASE(cached_attention, 3, 300, 38, 1, true),
    CASE(cached_attention, 2, 300, 64, HEADS, true),
    CASE(matmul, 9, 260, 301, FS_GELU),
    CASE(bfloat16_matmul, 1, 701, 40),
    CASE(bfloat16_matmul, 20, 33, 1),
    CASE(bfloat16_matmul, 131, 1101, 5),
    CASE(quantized_matmul, 1, 700, 40, 4),
    CASE(quantized_matmul, 3, 33, 1, 4),
    CASE(quantized_matmul, 4, 700, 40, 8),
    CASE(quantized_matmul, 2, 65, 2, 8),
    CASE(quantized_matmul, 5, 130, 3, 8),
    CASE(quantized_matmul, 131, 1100, 5, 4),
    CASE(windows, 2, 1, 3, 1),
    CASE(windows, 41, 19, 3, 2),
    CASE(doubles, 3),
    CASE(updates, 3),
    CASE(doubles, 3),
    CASE(updates, 150001),
};

static void run_case(size_t index, int threads) {
    while (run.array_count) free(run.arrays[--run.array_count]);
    run.random = (uint32_t)index, run.result_count = 0;
    fs_set_threads(threads);
    CASES[index].body(CASES[index].sizes);
}

static void compare(const float *expected) {
    for (int64_t array = 0, start = 0; array < run.result_count; start = run.ends[array++]) {
        float largest = 1;
        for (int64_t i = start; i < run.ends[array]; i++) largest = fmaxf(largest, fabsf(expected[i]));
        for (int64_t i = start; i < run.ends[array]; i++)
            require(fabs(run.results[i] - expected[i]) <= TOLERANCE * largest, "it differs from the record");
    }
}

int main(int argc, char **argv) {
    static float other[MOST_RESULTS];
    require(argc == 3, "give `record` or `check`, and a file");
    const bool recording = strcmp(argv[1], "record") == 0;
    FILE *file = fopen(argv[2], recording ? "wb" : "rb");
    require(file != NULL, "cannot open the record");
    fs_init();
    for (int isa = 0; fs_isa_name(isa); isa++) {
        if (recording && fs_isa_name(isa + 1)) continue;
        fs_select_isa(isa);
        rewind(file);
        for (size_t i = 0; i < sizeof CASES / sizeof *CASES; i++) {
            current_case = CASES[i].name;
            run_case(i, 1);
            const size_t count = (size_t)result_floats();
            memcpy(other, run.results, count * sizeof *other);
            run_case(i, 3);
            require(memcmp(other, run.results, count * sizeof *other) == 0, "its bits depend on the threads");
            const size_t moved =
                recording ? fwrite(other, sizeof *other, count, file) : fread(other, sizeof *other, count, file);
            require(moved == count, "the record is cut short");
            compare(other);
        }
        printf("%s: %d cases passed\n", fs_current_isa(), (int)(sizeof CASES / sizeof *CASES));
    }
    return fclose(file) != 0;
}
