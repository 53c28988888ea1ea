/* The SIMD primitives of scalar.h for AVX-512. */
#include <immintrin.h>

#include "runtime/compiler.h"

enum { LANES = 16, TILE_VECTORS = 4, TILE_ROWS = 6 };

typedef __m512 vec;
typedef __m512i uvec;
typedef __mmask16 lane_mask;

FS_INLINE lane_mask mask_from_bits(uint32_t bits) { return (lane_mask)bits; }

FS_INLINE vec v_set(float x) { return _mm512_set1_ps(x); }
FS_INLINE vec v_load(const float *p) { return _mm512_loadu_ps(p); }
FS_INLINE void v_store(float *p, vec x) { _mm512_storeu_ps(p, x); }
FS_INLINE vec v_load_first(const float *p, int n) { return _mm512_maskz_loadu_ps(mask_from_bits((1u << n) - 1), p); }
FS_INLINE void v_store_first(float *p, vec x, int n) { _mm512_mask_storeu_ps(p, mask_from_bits((1u << n) - 1), x); }

FS_INLINE vec v_add(vec a, vec b) { return _mm512_add_ps(a, b); }
FS_INLINE vec v_sub(vec a, vec b) { return _mm512_sub_ps(a, b); }
FS_INLINE vec v_mul(vec a, vec b) { return _mm512_mul_ps(a, b); }
FS_INLINE vec v_div(vec a, vec b) { return _mm512_div_ps(a, b); }
FS_INLINE vec v_sqrt(vec x) { return _mm512_sqrt_ps(x); }
FS_INLINE vec v_fma(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
FS_INLINE vec v_max(vec a, vec b) { return _mm512_max_ps(a, b); }
FS_INLINE vec v_min(vec a, vec b) { return _mm512_min_ps(a, b); }

FS_INLINE float v_sum_lanes(vec x) { return _mm512_reduce_add_ps(x); }
FS_INLINE float v_max_lanes(vec x) { return _mm512_reduce_max_ps(x); }

FS_INLINE lane_mask v_equal(vec a, vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ); }
FS_INLINE vec v_select(lane_mask mask, vec yes, vec no) { return _mm512_mask_blend_ps(mask, no, yes); }

FS_INLINE uvec u_set(uint32_t x) { return _mm512_set1_epi32((int)x); }
FS_INLINE uvec u_load(const uint32_t *p) { return _mm512_loadu_si512(p); }
FS_INLINE uvec u_add(uvec a, uvec b) { return _mm512_add_epi32(a, b); }
FS_INLINE uvec u_mul(uvec a, uvec b) { return _mm512_mullo_epi32(a, b); }
FS_INLINE uvec u_and(uvec a, uvec b) { return _mm512_and_si512(a, b); }
FS_INLINE uvec u_xor(uvec a, uvec b) { return _mm512_xor_si512(a, b); }
FS_INLINE uvec u_shift_left(uvec x, int bits) { return _mm512_slli_epi32(x, (unsigned)bits); }
FS_INLINE uvec u_shift_right(uvec x, int bits) { return _mm512_srli_epi32(x, (unsigned)bits); }
FS_INLINE lane_mask u_less(uvec a, uvec b) { return _mm512_cmplt_epi32_mask(a, b); }

FS_INLINE uvec u_bits_of(vec x) { return _mm512_castps_si512(x); }
FS_INLINE vec v_from_bits(uvec bits) { return _mm512_castsi512_ps(bits); }

FS_INLINE vec v_mantissa_to_exponent(vec x) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(x), 23));
}

/* Interleaving row i with row i + 8 rotates the bits of (row, lane) by one; four times swaps them. */
FS_INLINE void v_transpose(vec rows[LANES]) {
    const uvec low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const uvec high = u_add(low, u_set(8));
    FS_UNROLLED (round, 4) {
        vec mixed[LANES];
        FS_UNROLLED (i, 8) {
            mixed[2 * i] = _mm512_permutex2var_ps(rows[i], low, rows[i + 8]);
            mixed[2 * i + 1] = _mm512_permutex2var_ps(rows[i], high, rows[i + 8]);
        }
        FS_UNROLLED (i, LANES) rows[i] = mixed[i];
    }
}

FS_INLINE void u_store(uint32_t *p, uvec x) { _mm512_storeu_si512(p, x); }
FS_INLINE vec v_from_integers(uvec x) { return _mm512_cvtepi32_ps(x); }
enum { BYTE_BIAS = 128 };
FS_INLINE uvec u_dot_bytes(uvec a, uvec b, uvec c) {
    return u_add(c, _mm512_madd_epi16(_mm512_maddubs_epi16(b, a), _mm512_set1_epi16(1)));
}
FS_INLINE uvec u_look_up(const int8_t table[16], uvec x) {
    return _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)table)), x);
}
