/* Compiles the quantised matmul again, for a processor that has u_dot_bytes. Its integer sums are identical. */
#include <math.h>
#include <string.h>

#include "kernels/dispatch.h"
#include "simd/control.h"

#define HAS_DOT_BYTES
#include "kernels/quantized_matmul.h"

void USE_BYTES_SYMBOL(fs_kernels *kernels) {
    kernels->depths_in_word = DEPTHS_IN_WORD;
    kernels->round_row = round_row;
    kernels->multiply_quantized = multiply_quantized;
}
