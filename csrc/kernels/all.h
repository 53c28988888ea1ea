/* Compiles every kernel with the SIMD primitives that the including file chose, and exports the dispatch table. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "kernels/dispatch.h"
#include "simd/control.h"
#include "simd/math.h"

#include "kernels/activation.h"
#include "kernels/pack.h"
#include "kernels/matmul.h"
#include "kernels/quantized_matmul.h"
#include "kernels/round_row.h"
#include "kernels/streamed_matmul.h"

#include "kernels/cells.h"
#include "kernels/dequantize.h"
#include "kernels/dropout.h"
#include "kernels/functions.h"
#include "kernels/pairs.h"
#include "kernels/rotary.h"
#include "kernels/rows.h"
#include "kernels/softmax.h"
#include "kernels/update.h"

#include "kernels/attention_tile.h"
#include "kernels/bfloat16_matmul.h"
#include "kernels/cached_attention.h"
#include "kernels/norm.h"

#include "kernels/attention.h"

const fs_kernels KERNELS_SYMBOL = {
    .name = KERNELS_NAME,
    .lanes = LANES,
    .strip_width = STRIP_WIDTH,
    .one = 1,
#define KERNEL(result, name, parameters) .name = name,
#include "kernels/list.h"
#undef KERNEL
    .functions = function_kernels,
    .cell_forward = {[FS_CELL_TANH] = {tanh_forward},
                     [FS_CELL_LSTM] = {lstm_forward},
                     [FS_CELL_GRU] = {gru_gates_forward, gru_blend_forward}},
    .cell_backward = {[FS_CELL_TANH] = {tanh_backward},
                      [FS_CELL_LSTM] = {lstm_backward},
                      [FS_CELL_GRU] = {gru_blend_backward, gru_reset_backward}},
};
