/* Compiles every kernel over the vocabulary that the including file chose, and exports the table. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "kernels/table.h"
#include "simd/control.h"
#include "simd/math.h"

#include "kernels/activation.h"
#include "kernels/pack.h"
#include "kernels/product.h"
#include "kernels/streamed_product.h"

#include "kernels/cells.h"
#include "kernels/dropout.h"
#include "kernels/norm.h"
#include "kernels/pairs.h"
#include "kernels/rows.h"
#include "kernels/softmax.h"
#include "kernels/update.h"

#include "kernels/attention_tile.h"

#include "kernels/attention.h"

const fs_kernels KERNELS_SYMBOL = {
    .name = KERNELS_NAME,
    .lanes = LANES,
    .strip_width = STRIP_WIDTH,
    .one = 1,
    .pair_row = pair_row,
    .pack = pack,
    .multiply = multiply,
    .multiply_by_dots = multiply_by_dots,
    .multiply_by_rows = multiply_by_rows,
    .dot_rows = dot_rows,
    .add_rows = add_rows,
    .finish = finish,
    .sigmoid_row = sigmoid_row,
    .row_max = row_max,
    .sum_exps = sum_exps,
    .softmax_gradient = softmax_gradient,
    .sum_below = sum_below,
    .exponentiate_rows = exponentiate_rows,
    .fold_columns = fold_columns,
    .cell_forward = {[FS_CELL_TANH] = {tanh_forward},
                     [FS_CELL_LSTM] = {lstm_forward},
                     [FS_CELL_GRU] = {gru_gates_forward, gru_blend_forward}},
    .cell_backward = {[FS_CELL_TANH] = {tanh_backward},
                      [FS_CELL_LSTM] = {lstm_backward},
                      [FS_CELL_GRU] = {gru_blend_backward, gru_reset_backward}},
    .dropout_row = dropout_row,
    .add_norm_row = add_norm_row,
    .add_norm_row_backward = add_norm_row_backward,
    .attend = attend,
    .attend_backward = attend_backward,
    .attention_weights = attention_weights,
    .add_scaled = add_scaled,
    .scale_and_shift = scale_and_shift,
    .sum_squares = sum_squares,
    .adam = adam_step,
    .momentum = momentum_step,
    .rms = rms_step,
};
