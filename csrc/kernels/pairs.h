/* Rounding to bfloat16 and back, two values to a 32-bit word. The first is in the upper half. */

FS_INLINE vec first_of_pairs(vec words) { return v_from_bits(u_and(u_bits_of(words), u_set(0xffff0000))); }
FS_INLINE vec second_of_pairs(vec words) { return v_from_bits(u_shift_left(u_bits_of(words), 16)); }

#ifndef v_pair /* unless the instruction set can convert */
/* Rounds to nearest, ties to even, into the upper half. A NaN is replaced first, since a carry could overflow it. */
FS_INLINE uvec rounded_to_bf16(vec x) {
    const uvec bits = u_bits_of(v_select(v_equal(x, x), x, v_set(NAN))), odd = u_and(u_shift_right(bits, 16), u_set(1));
    return u_and(u_add(u_add(bits, u_set(0x7fff)), odd), u_set(0xffff0000));
}

FS_INLINE vec v_pair(vec first, vec second) {
    return v_from_bits(u_add(rounded_to_bf16(first), u_shift_right(rounded_to_bf16(second), 16)));
}
#endif
