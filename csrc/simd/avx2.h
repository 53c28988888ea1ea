/* The SIMD primitives of scalar.h for AVX2 with FMA. */
#include <immintrin.h>

#include "runtime/compiler.h"

enum { LANES = 8, TILE_VECTORS = 2, TILE_ROWS = 6 };

typedef __m256 vec;
typedef __m256i uvec;
typedef __m256 lane_mask; /* only the sign bits matter */

FS_INLINE uvec u_set(uint32_t x) { return _mm256_set1_epi32((int)x); }
FS_INLINE uvec u_load(const uint32_t *p) { return _mm256_loadu_si256((const uvec *)p); }
FS_INLINE uvec u_add(uvec a, uvec b) { return _mm256_add_epi32(a, b); }
FS_INLINE uvec u_mul(uvec a, uvec b) { return _mm256_mullo_epi32(a, b); }
FS_INLINE uvec u_and(uvec a, uvec b) { return _mm256_and_si256(a, b); }
FS_INLINE uvec u_xor(uvec a, uvec b) { return _mm256_xor_si256(a, b); }
FS_INLINE uvec u_shift_left(uvec x, int bits) { return _mm256_slli_epi32(x, bits); }
FS_INLINE uvec u_shift_right(uvec x, int bits) { return _mm256_srli_epi32(x, bits); }
FS_INLINE lane_mask u_less(uvec a, uvec b) { return _mm256_castsi256_ps(_mm256_cmpgt_epi32(b, a)); }

FS_INLINE uvec first_lanes(int n) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(n), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

FS_INLINE vec v_set(float x) { return _mm256_set1_ps(x); }
FS_INLINE vec v_load(const float *p) { return _mm256_loadu_ps(p); }
FS_INLINE void v_store(float *p, vec x) { _mm256_storeu_ps(p, x); }
FS_INLINE vec v_load_first(const float *p, int n) { return _mm256_maskload_ps(p, first_lanes(n)); }
FS_INLINE void v_store_first(float *p, vec x, int n) { _mm256_maskstore_ps(p, first_lanes(n), x); }

FS_INLINE vec v_add(vec a, vec b) { return _mm256_add_ps(a, b); }
FS_INLINE vec v_sub(vec a, vec b) { return _mm256_sub_ps(a, b); }
FS_INLINE vec v_mul(vec a, vec b) { return _mm256_mul_ps(a, b); }
FS_INLINE vec v_div(vec a, vec b) { return _mm256_div_ps(a, b); }
FS_INLINE vec v_sqrt(vec x) { return _mm256_sqrt_ps(x); }
FS_INLINE vec v_fma(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
FS_INLINE vec v_max(vec a, vec b) { return _mm256_max_ps(a, b); }
FS_INLINE vec v_min(vec a, vec b) { return _mm256_min_ps(a, b); }

FS_INLINE float v_sum_lanes(vec x) {
    x = v_add(x, _mm256_permute2f128_ps(x, x, 1));
    x = v_add(x, _mm256_permute_ps(x, 0x4e));
    return _mm256_cvtss_f32(v_add(x, _mm256_permute_ps(x, 0xb1)));
}

FS_INLINE float v_max_lanes(vec x) {
    x = v_max(x, _mm256_permute2f128_ps(x, x, 1));
    x = v_max(x, _mm256_permute_ps(x, 0x4e));
    return _mm256_cvtss_f32(v_max(x, _mm256_permute_ps(x, 0xb1)));
}

FS_INLINE lane_mask v_equal(vec a, vec b) { return _mm256_cmp_ps(a, b, _CMP_EQ_OQ); }
FS_INLINE lane_mask mask_from_bits(uint32_t bits) {
    return _mm256_castsi256_ps(_mm256_sllv_epi32(u_set(bits), _mm256_setr_epi32(31, 30, 29, 28, 27, 26, 25, 24)));
}
FS_INLINE vec v_select(lane_mask mask, vec yes, vec no) { return _mm256_blendv_ps(no, yes, mask); }

FS_INLINE uvec u_bits_of(vec x) { return _mm256_castps_si256(x); }
FS_INLINE vec v_from_bits(uvec bits) { return _mm256_castsi256_ps(bits); }

FS_INLINE vec v_mantissa_to_exponent(vec x) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(x), 23));
}

/* Transposes the four 4 x 4 quarters, then swaps the two that are off the diagonal. */
FS_INLINE void v_transpose(vec rows[LANES]) {
    vec quarters[LANES];
    FS_UNROLLED (half, 2) {
        const int i = 4 * half;
        vec even_low = _mm256_unpacklo_ps(rows[i], rows[i + 2]);
        vec even_high = _mm256_unpackhi_ps(rows[i], rows[i + 2]);
        vec odd_low = _mm256_unpacklo_ps(rows[i + 1], rows[i + 3]);
        vec odd_high = _mm256_unpackhi_ps(rows[i + 1], rows[i + 3]);
        quarters[i] = _mm256_unpacklo_ps(even_low, odd_low);
        quarters[i + 1] = _mm256_unpackhi_ps(even_low, odd_low);
        quarters[i + 2] = _mm256_unpacklo_ps(even_high, odd_high);
        quarters[i + 3] = _mm256_unpackhi_ps(even_high, odd_high);
    }
    FS_UNROLLED (i, 4) {
        rows[i] = _mm256_permute2f128_ps(quarters[i], quarters[i + 4], 0x20);
        rows[i + 4] = _mm256_permute2f128_ps(quarters[i], quarters[i + 4], 0x31);
    }
}

FS_INLINE void u_store(uint32_t *p, uvec x) { _mm256_storeu_si256((uvec *)p, x); }
FS_INLINE vec v_from_integers(uvec x) { return _mm256_cvtepi32_ps(x); }
enum { BYTE_BIAS = 128 };
FS_INLINE uvec u_dot_bytes(uvec a, uvec b, uvec c) {
    uvec pairs = _mm256_maddubs_epi16(b, a);
#ifdef __GNUC__ /* GCC would otherwise hold the ones in a register, delay the additions, and run out of registers */
    static const __v16hi ONES = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
    __asm__("vpmaddwd %2, %1, %1\n\tvpaddd %1, %0, %0" : "+x"(c), "+x"(pairs) : "m"(ONES));
    return c;
#else
    return u_add(c, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
#endif
}
FS_INLINE uvec u_look_up(const int8_t table[16], uvec x) {
    return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)table)), x);
}
