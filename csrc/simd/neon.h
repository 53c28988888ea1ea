/* The SIMD primitives of scalar.h for AArch64 NEON. */
#include <arm_neon.h>

#include "runtime/compiler.h"

/* Arm's multiply-add cannot broadcast from memory, so each row needs a register. Six rows would need 34 of the 32. */
enum { LANES = 4, TILE_VECTORS = 4, TILE_ROWS = 5 };

typedef float32x4_t vec;
typedef uint32x4_t uvec;
typedef uint32x4_t lane_mask;

FS_INLINE vec v_set(float x) { return vdupq_n_f32(x); }
FS_INLINE vec v_load(const float *p) { return vld1q_f32(p); }
FS_INLINE void v_store(float *p, vec x) { vst1q_f32(p, x); }

FS_INLINE vec v_load_first(const float *p, int n) {
    vec x = v_set(0);
    if (n > 0) x = vld1q_lane_f32(p, x, 0);
    if (n > 1) x = vld1q_lane_f32(p + 1, x, 1);
    if (n > 2) x = vld1q_lane_f32(p + 2, x, 2);
    return x;
}

FS_INLINE void v_store_first(float *p, vec x, int n) {
    if (n > 0) vst1q_lane_f32(p, x, 0);
    if (n > 1) vst1q_lane_f32(p + 1, x, 1);
    if (n > 2) vst1q_lane_f32(p + 2, x, 2);
}

FS_INLINE vec v_add(vec a, vec b) { return vaddq_f32(a, b); }
FS_INLINE vec v_sub(vec a, vec b) { return vsubq_f32(a, b); }
FS_INLINE vec v_mul(vec a, vec b) { return vmulq_f32(a, b); }
FS_INLINE vec v_div(vec a, vec b) { return vdivq_f32(a, b); }
FS_INLINE vec v_sqrt(vec x) { return vsqrtq_f32(x); }
FS_INLINE vec v_fma(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
FS_INLINE vec v_max(vec a, vec b) { return vmaxq_f32(a, b); }
FS_INLINE vec v_min(vec a, vec b) { return vminq_f32(a, b); }

FS_INLINE float v_sum_lanes(vec x) { return vaddvq_f32(x); }
FS_INLINE float v_max_lanes(vec x) { return vmaxvq_f32(x); }

FS_INLINE uvec u_set(uint32_t x) { return vdupq_n_u32(x); }
FS_INLINE uvec u_load(const uint32_t *p) { return vld1q_u32(p); }
FS_INLINE uvec u_add(uvec a, uvec b) { return vaddq_u32(a, b); }
FS_INLINE uvec u_mul(uvec a, uvec b) { return vmulq_u32(a, b); }
FS_INLINE uvec u_and(uvec a, uvec b) { return vandq_u32(a, b); }
FS_INLINE uvec u_xor(uvec a, uvec b) { return veorq_u32(a, b); }
FS_INLINE uvec u_shift_left(uvec x, int bits) { return vshlq_u32(x, vdupq_n_s32(bits)); }
FS_INLINE uvec u_shift_right(uvec x, int bits) { return vshlq_u32(x, vdupq_n_s32(-bits)); }
FS_INLINE lane_mask u_less(uvec a, uvec b) { return vcltq_u32(a, b); }

FS_INLINE lane_mask v_equal(vec a, vec b) { return vceqq_f32(a, b); }
FS_INLINE lane_mask mask_from_bits(uint32_t bits) {
    static const uint32_t lane_bits[LANES] = {1, 2, 4, 8};
    return vtstq_u32(u_set(bits), u_load(lane_bits));
}
FS_INLINE vec v_select(lane_mask mask, vec yes, vec no) { return vbslq_f32(mask, yes, no); }

FS_INLINE uvec u_bits_of(vec x) { return vreinterpretq_u32_f32(x); }
FS_INLINE vec v_from_bits(uvec bits) { return vreinterpretq_f32_u32(bits); }

FS_INLINE vec v_mantissa_to_exponent(vec x) { return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(x), 23)); }

FS_INLINE void v_transpose(vec rows[LANES]) {
    vec even_low = vzip1q_f32(rows[0], rows[2]), even_high = vzip2q_f32(rows[0], rows[2]);
    vec odd_low = vzip1q_f32(rows[1], rows[3]), odd_high = vzip2q_f32(rows[1], rows[3]);
    rows[0] = vzip1q_f32(even_low, odd_low);
    rows[1] = vzip2q_f32(even_low, odd_low);
    rows[2] = vzip1q_f32(even_high, odd_high);
    rows[3] = vzip2q_f32(even_high, odd_high);
}

FS_INLINE void u_store(uint32_t *p, uvec x) { vst1q_u32(p, x); }
FS_INLINE vec v_from_integers(uvec x) { return vcvtq_f32_s32(vreinterpretq_s32_u32(x)); }
enum { BYTE_BIAS = 0 };
FS_INLINE uvec u_dot_bytes(uvec a, uvec b, uvec c) {
    const int8x16_t x = vreinterpretq_s8_u32(a), y = vreinterpretq_s8_u32(b);
    const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(x), vget_low_s8(y)), vmull_high_s8(x, y));
    return vreinterpretq_u32_s32(vpadalq_s16(vreinterpretq_s32_u32(c), pairs));
}
FS_INLINE uvec u_look_up(const int8_t table[16], uvec x) {
    return vreinterpretq_u32_s8(vqtbl1q_s8(vld1q_s8(table), vreinterpretq_u8_u32(x)));
}
