/* Compiles the quantised product once more, for a processor that has u_dot_bytes. Its sums are the same integers. */
#include <math.h>
#include <string.h>

#include "kernels/table.h"
#include "simd/control.h"

#define HAS_DOT_BYTES
#include "kernels/quantized_product.h"

void USE_BYTES_SYMBOL(fs_kernels *kernels) {
    kernels->depths_in_word = DEPTHS_IN_WORD;
    kernels->round_row = round_row;
    kernels->multiply_quantized = multiply_quantized;
}
