#include "runtime/compiler.h"

#if FS_AVX512_BF16
#include "simd/avx512_bf16.h"

#define MULTIPLY_SYMBOL fs_avx512_multiply_pairs
#include "kernels/paired_matmul.h"
#endif
