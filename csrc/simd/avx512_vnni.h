/* The one primitive that AVX-512 VNNI adds. */
#include "simd/avx512.h"

enum { BYTE_BIAS = 128 };

/* Adds the products of four pairs of bytes to c. a's bytes are signed. b's are unsigned, with BYTE_BIAS added. */
FS_INLINE uvec u_dot_bytes(uvec a, uvec b, uvec c) { return _mm512_dpbusd_epi32(c, b, a); }
