/* What differs between compilers, and the integer helpers that every file uses. */
#ifndef FS_COMPILER_H
#define FS_COMPILER_H

#include <stdint.h>

#if defined(__x86_64__) || (defined(_M_X64) && !defined(_M_ARM64EC))
#define FS_X86 1
#elif defined(__aarch64__) || defined(_M_ARM64)
#define FS_ARM 1
#endif

#if FS_X86 && !defined(_MSC_VER)
#define FS_AVX512_BF16 1
#define FS_AVX512_VNNI 1
#if __GNUC__ >= 12 || __clang_major__ >= 14 /* older ones may come with an assembler that lacks it */
#define FS_AVX_VNNI 1
#endif
#endif

/* FS_BUILDS_DOTPROD comes from a build that gives isa/neon_dotprod.c its flag. */
#if FS_ARM && (defined(FS_BUILDS_DOTPROD) || defined(__ARM_FEATURE_DOTPROD))
#define FS_NEON_DOTPROD 1
#if defined(FS_BUILDS_DOTPROD) && (__GNUC__ >= 11 || __clang_major__ >= 14) /* as for AVX-VNNI */
#define FS_NEON_I8MM 1
#endif
#endif

#if defined(__GNUC__) || defined(__clang__)
#define FS_INLINE static inline __attribute__((always_inline))
#else
#define FS_INLINE static __forceinline
#endif

/* Counts i from 0 to a small constant, fully unrolled, so that arrays indexed by i live in registers. */
#if defined(__clang__)
#define FS_UNROLL_HINT _Pragma("clang loop unroll(full)")
#ifdef __aarch64__ /* where older versions load the next steps so early that they spill */
#define FS_UNROLL_PARTLY _Pragma("clang loop unroll(disable)")
#else
#define FS_UNROLL_PARTLY _Pragma("clang loop unroll_count(4)")
#endif
#define FS_NO_UNROLL_HINT
#elif defined(__GNUC__)
#define FS_UNROLL_HINT _Pragma("GCC unroll 16")
#define FS_UNROLL_PARTLY _Pragma("GCC unroll 4")
#define FS_NO_UNROLL_HINT _Pragma("GCC unroll 1")
#else
#define FS_UNROLL_HINT
#define FS_UNROLL_PARTLY
#define FS_NO_UNROLL_HINT
#endif
#define FS_UNROLLED(i, count) FS_UNROLL_HINT for (int i = 0; i < (count); i++)
/* The same for a loop that should be vectorised, which GCC would unroll first. */
#define FS_NOT_UNROLLED(i, count) FS_NO_UNROLL_HINT for (int i = 0; i < (count); i++)

enum { FS_LINE_BYTES = 64, FS_LINE_FLOATS = 16 };

FS_INLINE int64_t fs_min(int64_t a, int64_t b) { return a < b ? a : b; }
FS_INLINE int64_t fs_max(int64_t a, int64_t b) { return a > b ? a : b; }
FS_INLINE int64_t fs_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
FS_INLINE int64_t fs_round_up(int64_t a, int64_t b) { return fs_ceil_div(a, b) * b; }

/* Returns where part `index` starts when `total` items are cut into `parts` nearly equal runs. */
FS_INLINE int64_t fs_part_start(int64_t total, int64_t parts, int64_t index) {
    return index * (total / parts) + fs_min(index, total % parts);
}

#endif
