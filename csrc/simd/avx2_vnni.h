/* The one word that AVX-VNNI adds: u_dot_halves in a single instruction. */
#include "simd/avx2.h"

/* In assembly, because a compiler that is too old for -mavxvnni would refuse the flag even for an empty file. */
FS_INLINE uvec u_fused_dot_halves(uvec a, uvec b, uvec c) {
    __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
    return c;
}
