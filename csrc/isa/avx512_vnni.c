#include "runtime/compiler.h"

#if FS_AVX512_VNNI
#include "simd/avx512_vnni.h"

#define USE_FUSED_DOT_SYMBOL fs_use_avx512_vnni
#include "kernels/fused_dot_matmul.h"
#endif
