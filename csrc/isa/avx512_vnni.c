#include "runtime/compiler.h"

#if FS_AVX512_VNNI
#include "simd/avx512_vnni.h"

#define MULTIPLY_SYMBOL fs_avx512_vnni_multiply_quantized
#include "kernels/vnni_product.h"
#endif
