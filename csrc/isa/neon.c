#include "runtime/compiler.h"

#if FS_ARM
#include "simd/neon.h"

#define KERNELS_SYMBOL fs_neon_kernels
#define KERNELS_NAME "neon"
#include "kernels/all.h"
#endif
