/* Instructions that compute nothing: prefetch, pause and the floating-point mode. */
#ifndef FS_SIMD_CONTROL_H
#define FS_SIMD_CONTROL_H

#include "runtime/compiler.h"

#if FS_X86
#include <emmintrin.h>
#elif defined(_MSC_VER)
#include <intrin.h>
#endif

FS_INLINE uintptr_t bytes_of(int64_t floats) { return (uintptr_t)floats * sizeof(float); }

/* A prefetch never faults, so its address may lie outside any buffer. It is an integer because
 * C forbids even forming such a pointer. */
FS_INLINE uintptr_t address_of(const float *base, int64_t offset) { return (uintptr_t)base + bytes_of(offset); }

#if defined(__GNUC__) || defined(__clang__)
FS_INLINE void prefetch_soon(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 3); }
FS_INLINE void prefetch_later(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 2); }
FS_INLINE void prefetch_once(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 0); }
#elif FS_X86
FS_INLINE void prefetch_soon(uintptr_t address) { _mm_prefetch((const char *)address, _MM_HINT_T0); }
FS_INLINE void prefetch_later(uintptr_t address) { _mm_prefetch((const char *)address, _MM_HINT_T1); }
FS_INLINE void prefetch_once(uintptr_t address) { _mm_prefetch((const char *)address, _MM_HINT_NTA); }
#else
FS_INLINE void prefetch_soon(uintptr_t address) { __prefetch((const void *)address); }
FS_INLINE void prefetch_later(uintptr_t address) { __prefetch((const void *)address); }
FS_INLINE void prefetch_once(uintptr_t address) { __prefetch((const void *)address); }
#endif

enum {
    STREAM_AHEAD = 512, /* floats to prefetch ahead: the hardware stops at each page */
    SPARSE_FETCH = 64,  /* floats between prefetches that only start the hardware prefetcher */
};

typedef uint64_t float_mode;

#if FS_X86
enum { FLUSH_BITS = 0x8040 }; /* MXCSR: flush to zero, denormals are zero */
FS_INLINE void cpu_pause(void) { _mm_pause(); }
FS_INLINE float_mode get_float_mode(void) { return _mm_getcsr(); }
FS_INLINE void set_float_mode(float_mode mode) { _mm_setcsr((unsigned)mode); }
#elif FS_ARM && defined(_MSC_VER)
enum { FLUSH_BITS = 1 << 24 }; /* FPCR.FZ */
FS_INLINE void cpu_pause(void) { __yield(); }
FS_INLINE float_mode get_float_mode(void) { return (float_mode)_ReadStatusReg(ARM64_FPCR); }
FS_INLINE void set_float_mode(float_mode mode) { _WriteStatusReg(ARM64_FPCR, (__int64)mode); }
#elif FS_ARM
enum { FLUSH_BITS = 1 << 24 }; /* FPCR.FZ */
FS_INLINE void cpu_pause(void) { __asm__ volatile("isb"); }
FS_INLINE float_mode get_float_mode(void) {
    float_mode mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
FS_INLINE void set_float_mode(float_mode mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
enum { FLUSH_BITS = 0 };
FS_INLINE void cpu_pause(void) {}
FS_INLINE float_mode get_float_mode(void) { return 0; }
FS_INLINE void set_float_mode(float_mode mode) { (void)mode; }
#endif

/* Arithmetic on subnormals is many times slower, and decaying averages reach them. Returns the
 * mode to restore. */
FS_INLINE float_mode flush_subnormals(void) {
    float_mode previous = get_float_mode();
    set_float_mode(previous | FLUSH_BITS);
    return previous;
}

#endif
