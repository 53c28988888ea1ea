#include "runtime/compiler.h"

#if FS_AVX512_BF16
#include "simd/avx512_bf16.h"

#define USE_PAIRS_SYMBOL fs_use_avx512_pairs
#include "kernels/paired_matmul.h"
#endif
