/* The primitive of avx512_vnni.h for Arm's dotprod. */
#include "simd/neon.h"

FS_INLINE uvec u_fused_dot_bytes(uvec a, uvec b, uvec c) {
    return vreinterpretq_u32_s32(vdotq_s32(vreinterpretq_s32_u32(c), vreinterpretq_s8_u32(b), vreinterpretq_s8_u32(a)));
}
