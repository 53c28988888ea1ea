# fastseq.h, as Cython sees it.
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

cdef extern from "fastseq.h" nogil:
    ctypedef enum fs_status:
        FS_OK
    ctypedef struct fs_matrix:
        float *data
        int64_t row, col
    ctypedef struct fs_rows:
        float *data
        int64_t row

    enum:
        FS_MAX_THREADS, FS_IDLE_MEMORY_CAP, FS_ATTENTION_STATS, FS_KEY_TILE, FS_CLASS_TILE, FS_MOST_RANKED
    void fs_init()
    const char *fs_isa_name(int index)
    void fs_select_isa(int index)
    const char *fs_current_isa()
    bint fs_has_bf16()
    void fs_want_bf16(bint wanted)
    bint fs_uses_bf16()
    void fs_set_threads(int threads)
    int fs_get_threads()
    void *fs_alloc(size_t size)
    void fs_free(void *block)
    size_t fs_idle_memory()

    ctypedef enum fs_activation:
        FS_NO_ACTIVATION, FS_RELU, FS_GELU, FS_GELU_TANH, FS_SWISH
    ctypedef struct fs_epilogue:
        fs_activation activation
        bint backward
        fs_rows slopes
    ctypedef struct fs_product:
        int64_t rows, cols, depth
        fs_matrix a, b
        fs_rows c
        float alpha
        bint accumulate
        const float *bias
        float *b_sums
        fs_epilogue epilogue
    fs_status fs_matmul(const fs_product *product)

    ctypedef struct fs_bags:
        int64_t count, size, width, table_rows
        fs_rows table
        const int64_t *ids
    void fs_gather(const fs_bags *bags, fs_rows out)
    void fs_bag_sums(const fs_bags *bags, const float *weights, fs_rows out)
    void fs_bag_dots(const fs_bags *bags, fs_rows x, float *dots)
    void fs_scatter(const fs_bags *bags, const float *weights, fs_rows x, bint accumulate)
    void fs_sampled_loss(const fs_bags *bags, fs_rows x, int64_t positives, float *ddots, double *losses)

    void fs_sigmoid(const float *x, int64_t count, float *out)
    void fs_softmax(fs_rows x, int64_t rows, int64_t cols, fs_rows out)
    void fs_likeliest(fs_rows scores, int64_t rows, int64_t classes, int64_t count, float *log_probs, int64_t *ids)
    ctypedef struct fs_output_layer:
        int64_t rows, width, classes
        fs_rows x
        fs_matrix weights
        const float *bias
    fs_status fs_likeliest_outputs(const fs_output_layer *layer, int64_t count, float *log_probs, int64_t *ids)

    ctypedef struct fs_softmax_stats:
        pass
    ctypedef struct fs_loss:
        int64_t rows, classes
        fs_rows scores
        const int64_t *labels
        float smoothing
        fs_softmax_stats *stats
    void fs_loss_forward(const fs_loss *loss, double *losses)
    void fs_loss_backward(const fs_loss *loss, float weight, fs_rows gradient)
    void fs_loss_in_place(const fs_loss *loss, double *losses)

    ctypedef struct fs_tiled_loss:
        int64_t rows, width, classes
        fs_rows x
        fs_matrix weights
        const int64_t *labels
        float smoothing
        float *exps
        float *factors
    fs_status fs_tiled_loss_forward(const fs_tiled_loss *loss, const float *bias, double *losses)
    fs_status fs_tiled_loss_backward(
        const fs_tiled_loss *loss, float weight, bint accumulate, fs_rows dx, fs_matrix dweights, float *dbias
    )

    ctypedef enum fs_cell:
        FS_CELL_TANH, FS_CELL_LSTM, FS_CELL_GRU
    ctypedef struct fs_recurrence:
        fs_cell cell
        int64_t batch, steps, width
        fs_matrix weights
        float *gates
        float *h_before
        float *memory
    ctypedef struct fs_state:
        float *h
        float *c
    int fs_cell_gates(fs_cell cell)
    fs_status fs_recurrence_forward(const fs_recurrence *recurrence, fs_state first, float *hs, fs_state last)
    fs_status fs_recurrence_backward(
        const fs_recurrence *recurrence, const float *dhs, const float *dc_last, float *dgates, fs_state dfirst
    )

    ctypedef struct fs_dropout:
        uint64_t key
        uint32_t threshold
        float scale
    void fs_apply_dropout(const fs_dropout *dropout, fs_rows x, int64_t rows, int64_t cols, fs_rows out)

    ctypedef struct fs_add_norm:
        int64_t rows, width
        fs_dropout dropout
        const float *gamma
        const float *beta
        float epsilon
        float *normal
        float *scales
    void fs_add_norm_forward(const fs_add_norm *norm, fs_rows x, fs_rows branch, fs_rows total, fs_rows out)
    fs_status fs_add_norm_backward(
        const fs_add_norm *norm, fs_rows dout, fs_rows dtotal, fs_rows dx, fs_rows dbranch, float *dgamma, float *dbeta
    )

    ctypedef struct fs_heads:
        float *data
        int64_t batch, head, row
    ctypedef struct fs_mask:
        const uint8_t *data
        int64_t batch, head, row, col
    ctypedef struct fs_attention:
        int64_t batch, heads, queries, keys, key_width, value_width
        fs_heads q, k, v, bias
        fs_mask mask
        int64_t sequences
        const int64_t *query_offsets
        const int64_t *key_offsets
        float scale
        bint causal
        fs_dropout dropout
        float *saved
        int64_t saved_width
    ctypedef struct fs_attention_grads:
        fs_heads dout, dq, dk, dv, dbias
    fs_status fs_attention_forward(const fs_attention *attention, fs_heads out)
    fs_status fs_attention_backward(const fs_attention *attention, const fs_attention_grads *grads)
    fs_status fs_attention_weights(const fs_attention *attention, fs_heads weights)

    ctypedef struct fs_cached_attention:
        int64_t rows, heads, width, steps
        fs_rows q, table
        const int64_t *places
        float scale
    fs_status fs_attend_to_cache(const fs_cached_attention *attention, fs_rows out)

    ctypedef struct fs_adam:
        float rate, mean_gain, square_gain, epsilon, kept
    ctypedef struct fs_momentum:
        float rate, momentum, velocity_gain, grad_gain
    ctypedef struct fs_rms:
        float rate, decay, gain, epsilon
    void fs_add_scaled(float *y, const float *x, float factor, int64_t count)
    void fs_scale(float *x, float factor, int64_t count)
    fs_status fs_sum_squares(const float *x, int64_t count, double *total)
    void fs_adam_step(const fs_adam *adam, float *param, const float *grad, float *mean, float *square, int64_t count)
    void fs_momentum_step(const fs_momentum *rule, float *param, const float *grad, float *velocity, int64_t count)
    void fs_rms_step(const fs_rms *rule, float *param, const float *grad, float *square, int64_t count)
