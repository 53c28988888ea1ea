#include "runtime/compiler.h"

#if FS_X86
#include "simd/avx2.h"

#define KERNELS_SYMBOL fs_avx2_kernels
#define KERNELS_NAME "avx2"
#include "kernels/all.h"
#endif
