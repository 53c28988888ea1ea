/* The primitive of avx512_vnni.h for AVX-VNNI. */
#include "simd/avx2.h"

/* In assembly, because a compiler that is too old for -mavxvnni would refuse the flag even for an empty file. */
FS_INLINE uvec u_fused_dot_bytes(uvec a, uvec b, uvec c) {
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(c) : "x"(b), "x"(a));
    return c;
}
