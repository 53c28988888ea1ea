/* The primitives that AVX-512 BF16 adds. */
#include "simd/avx512.h"

FS_INLINE vec v_dot_pairs(vec a, vec b, vec c) { return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b); }

/* The conversion gives all of `second` and then all of `first`, so the halves are interleaved. */
#define v_pair v_pair
FS_INLINE vec v_pair(vec first, vec second) {
    const uvec lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    const uvec order = u_add(lanes, u_shift_left(u_add(lanes, u_set(LANES)), 16));
    return v_from_bits(_mm512_permutexvar_epi16(order, (uvec)_mm512_cvtne2ps_pbh(first, second)));
}

/* Pairs each even element of x, and then of y, with the next one. */
FS_INLINE vec v_pair_neighbours(vec x, vec y) {
    return v_from_bits(_mm512_rol_epi32((uvec)_mm512_cvtne2ps_pbh(y, x), 16));
}
