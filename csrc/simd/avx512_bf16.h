/* The one primitive that AVX-512 BF16 adds. */
#include "simd/avx512.h"

FS_INLINE vec v_dot_pairs(vec a, vec b, vec c) { return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b); }
