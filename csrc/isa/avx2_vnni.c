#include "runtime/compiler.h"

#if FS_AVX_VNNI
#include "simd/avx2_vnni.h"

#define MULTIPLY_SYMBOL fs_avx2_vnni_multiply_quantized
#include "kernels/vnni_product.h"
#endif
