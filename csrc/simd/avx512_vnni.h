/* The one word that AVX-512 VNNI adds: u_dot_halves in a single instruction. */
#include "simd/avx512.h"

FS_INLINE uvec u_fused_dot_halves(uvec a, uvec b, uvec c) { return _mm512_dpwssd_epi32(c, a, b); }
