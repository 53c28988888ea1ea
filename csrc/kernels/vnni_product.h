/* Compiles the quantised product once more, for a processor with VNNI. Its sums are the same integers. */
#include <string.h>

#include "kernels/table.h"
#include "simd/control.h"

#define u_product_step u_fused_dot_halves
#include "kernels/quantized_product.h"

void MULTIPLY_SYMBOL(const fs_quantized_block *block, uint32_t *scratch) { multiply_quantized(block, scratch); }
