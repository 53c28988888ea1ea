#include "runtime/compiler.h"

#if FS_AVX_VNNI
#include "simd/avx2_vnni.h"

#define USE_BYTES_SYMBOL fs_use_avx2_vnni
#include "kernels/byte_matmul.h"
#endif
