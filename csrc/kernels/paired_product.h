/* Compiles the product once more, for operands whose elements are pairs of bfloat16. */
#include <float.h>
#include <math.h>

#include "kernels/table.h"
#include "simd/control.h"
#include "simd/math.h"

#include "kernels/activation.h"

#define v_product_step v_dot_pairs
#include "kernels/product.h"

void MULTIPLY_SYMBOL(const fs_block *block) { multiply(block); }
