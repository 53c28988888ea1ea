/* This is slower than float32, so users cannot select it. It lets any machine test the rest of the bfloat16 path. */
#include "simd/scalar.h"

#define v_pair_neighbours v_pair /* with one lane, they are the same */
#define USE_PAIRS_SYMBOL fs_use_scalar_pairs
#include "kernels/paired_matmul.h"
