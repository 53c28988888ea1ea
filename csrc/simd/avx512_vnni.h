/* The one primitive that AVX-512 VNNI adds. */
#include "simd/avx512.h"

/* u_dot_bytes as one instruction. */
FS_INLINE uvec u_fused_dot_bytes(uvec a, uvec b, uvec c) { return _mm512_dpbusd_epi32(c, b, a); }
