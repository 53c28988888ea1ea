/* Independent multiply-adds on one core, as wide and as many as its registers hold. Returns the operations made. */
#if defined(__AVX512F__)
enum { LANES = 16, SUMS = 24 };
#elif defined(__AVX__)
enum { LANES = 8, SUMS = 12 };
#else
enum { LANES = 4, SUMS = 24 };
#endif

typedef float lanes __attribute__((vector_size(LANES * sizeof(float))));

double multiply_and_add(long rounds) {
    volatile lanes opaque = {0};
    const lanes half = opaque + 0.5f;
    lanes sums[SUMS];
    for (int i = 0; i < SUMS; i++) sums[i] = opaque;
    for (long round = 0; round < rounds; round++) {
#pragma GCC unroll 24
        for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * half + half;
    }
    for (int i = 0; i < SUMS; i++) opaque = sums[i];
    return 2.0 * LANES * SUMS * (double)rounds;
}
