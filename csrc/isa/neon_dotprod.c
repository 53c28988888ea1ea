#include "runtime/compiler.h"

#if FS_NEON_DOTPROD
#include "simd/neon_dotprod.h"

#define USE_BYTES_SYMBOL fs_use_neon_dotprod
#include "kernels/byte_matmul.h"
#endif
