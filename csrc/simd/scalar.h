/* The SIMD primitives with one lane. This file defines what each primitive means. */
#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "runtime/compiler.h"

enum { LANES = 1, TILE_VECTORS = 2, TILE_ROWS = 6 }; /* the last two are the matmul's register tile */
#define HAS_ONE_LANE

typedef float vec;
typedef uint32_t uvec;
typedef bool lane_mask;

FS_INLINE vec v_set(float x) { return x; }
FS_INLINE vec v_load(const float *p) { return *p; }
FS_INLINE void v_store(float *p, vec x) { *p = x; }

/* The first n lanes, 0 <= n < LANES. Other lanes load as zero; their memory is not touched. */
FS_INLINE vec v_load_first(const float *p, int n) { return (void)p, (void)n, 0; }
FS_INLINE void v_store_first(float *p, vec x, int n) { (void)p, (void)x, (void)n; }

FS_INLINE vec v_add(vec a, vec b) { return a + b; }
FS_INLINE vec v_sub(vec a, vec b) { return a - b; }
FS_INLINE vec v_mul(vec a, vec b) { return a * b; }
FS_INLINE vec v_div(vec a, vec b) { return a / b; }
FS_INLINE vec v_sqrt(vec x) { return sqrtf(x); }
FS_INLINE vec v_fma(vec a, vec b, vec c) { return a * b + c; } /* fused where the hardware can */

/* NaN if b is NaN; unspecified if only a is. */
FS_INLINE vec v_max(vec a, vec b) { return a > b ? a : b; }
FS_INLINE vec v_min(vec a, vec b) { return a < b ? a : b; }

FS_INLINE float v_sum_lanes(vec x) { return x; }
FS_INLINE float v_max_lanes(vec x) { return x; }

FS_INLINE lane_mask v_equal(vec a, vec b) { return a == b; }
FS_INLINE lane_mask mask_from_bits(uint32_t bits) { return bits & 1; } /* bit i is lane i */
FS_INLINE vec v_select(lane_mask mask, vec yes, vec no) { return mask ? yes : no; }

FS_INLINE uvec u_set(uint32_t x) { return x; }
FS_INLINE uvec u_load(const uint32_t *p) { return *p; }
FS_INLINE uvec u_add(uvec a, uvec b) { return a + b; }
FS_INLINE uvec u_mul(uvec a, uvec b) { return a * b; }
FS_INLINE uvec u_and(uvec a, uvec b) { return a & b; }
FS_INLINE uvec u_xor(uvec a, uvec b) { return a ^ b; }
FS_INLINE uvec u_shift_left(uvec x, int bits) { return x << bits; }
FS_INLINE uvec u_shift_right(uvec x, int bits) { return x >> bits; }
FS_INLINE lane_mask u_less(uvec a, uvec b) { return a < b; } /* both below 2^31 */

FS_INLINE uvec u_bits_of(vec x) {
    uvec bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

FS_INLINE vec v_from_bits(uvec bits) {
    vec x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

/* The float whose exponent field is the low bits of x's mantissa. */
FS_INLINE vec v_mantissa_to_exponent(vec x) { return v_from_bits(u_bits_of(x) << 23); }

/* Each lane of a and b holds two bfloat16. Adds both products to c. Only some instruction sets have this primitive. */
FS_INLINE vec v_dot_pairs(vec a, vec b, vec c) {
    const uvec x = u_bits_of(a), y = u_bits_of(b);
    return c + v_from_bits(x & 0xffff0000) * v_from_bits(y & 0xffff0000) + v_from_bits(x << 16) * v_from_bits(y << 16);
}

/* Transposes a LANES x LANES block in place. */
FS_INLINE void v_transpose(vec rows[LANES]) { (void)rows; }

/* ---- Signed integers: a lane is one of 32 bits, or four bytes ---- */

FS_INLINE void u_store(uint32_t *p, uvec x) { *p = x; }
FS_INLINE vec v_from_integers(uvec x) { return (float)(int32_t)x; }

/* Adds the products of four pairs of bytes to c. a's bytes are signed. b's have BYTE_BIAS added, and are unsigned
 * where that is 128. In a, bytes 0 and 1 must add up to at most 128 in magnitude, and so must bytes 2 and 3. */
enum { BYTE_BIAS = 0 };
FS_INLINE uvec u_dot_bytes(uvec a, uvec b, uvec c) {
    FS_UNROLLED (i, 4) c += (uvec)((int8_t)(a >> 8 * i) * (int8_t)(b >> 8 * i));
    return c;
}

/* Each byte, which is below 16, becomes that entry of the table. */
FS_INLINE uvec u_look_up(const int8_t table[16], uvec x) {
    uvec found = 0;
    FS_UNROLLED (i, 4) found |= (uvec)(uint8_t)table[x >> 8 * i & 15] << 8 * i;
    return found;
}
