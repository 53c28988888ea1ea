// RoPE. x and out are (1, 1, R, heads x 2 x half), and a row of cos_sin has `half` cosines and then as many sines.

// There is one element for each pair that is rotated. A thread reads its pair before it writes it, so out may be x.
KERNEL rotate(i64 count, i64 pairs_per_token, i64 half, HEADS(x), const float *cos_sin, const i64 *positions,
              int inverse, HEADS(out)) {
    FOR_EACH(i, count) {
        const i64 token = i / pairs_per_token, pair = i % pairs_per_token, j = pair % half;
        const i64 left = 2 * pair - j, right = left + half;
        const float *angles = cos_sin + positions[token] * 2 * half;
        const float cosine = angles[j], sine = inverse ? -angles[half + j] : angles[half + j];
        const float a = AT(x, 0, 0, token, left), b = AT(x, 0, 0, token, right);
        AT(out, 0, 0, token, left) = a * cosine - b * sine;
        AT(out, 0, 0, token, right) = b * cosine + a * sine;
    }
}
