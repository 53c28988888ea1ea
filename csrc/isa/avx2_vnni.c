#include "runtime/compiler.h"

#if FS_AVX_VNNI
#include "simd/avx2_vnni.h"

#define USE_FUSED_DOT_SYMBOL fs_use_avx2_vnni
#include "kernels/fused_dot_matmul.h"
#endif
