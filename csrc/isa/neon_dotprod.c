#include "runtime/compiler.h"

#if FS_NEON_DOTPROD
#include "simd/neon_dotprod.h"

#define USE_FUSED_DOT_SYMBOL fs_use_neon_dotprod
#include "kernels/fused_dot_matmul.h"
#endif

#if FS_NEON_I8MM
#include "kernels/i8mm_matmul.h"
#endif
