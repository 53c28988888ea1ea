/* Compiles the matmul once more, for operands whose elements are pairs of bfloat16. */
#include <float.h>
#include <math.h>

#include "kernels/dispatch.h"
#include "simd/control.h"
#include "simd/math.h"

#include "kernels/activation.h"

#define v_matmul_step v_dot_pairs
#include "kernels/matmul.h"

void MULTIPLY_SYMBOL(const fs_block *block) { multiply(block); }
