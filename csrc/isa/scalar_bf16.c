/* Slower than float32, so users are not offered it. It lets any machine test the rest of the bfloat16 path. */
#include "simd/scalar.h"

#define MULTIPLY_SYMBOL fs_scalar_multiply_pairs
#include "kernels/paired_product.h"
