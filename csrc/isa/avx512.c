#include "runtime/compiler.h"

#if FS_X86
#include "simd/avx512.h"

#define KERNELS_SYMBOL fs_avx512_kernels
#define KERNELS_NAME "avx512"
#include "kernels/all.h"
#endif
