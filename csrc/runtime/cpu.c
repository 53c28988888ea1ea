/* Finds what the processor and the operating system support, and picks a dispatch table of kernels. */
#include "runtime/platform.h"

#include "runtime/runtime.h"

extern const fs_kernels fs_scalar_kernels, fs_avx2_kernels, fs_avx512_kernels, fs_neon_kernels;
void fs_use_scalar_pairs(fs_kernels *), fs_use_avx512_pairs(fs_kernels *);

static const fs_kernels *usable[3];
static fs_kernels paired[3]; /* all zero where there is no bfloat16 */
static int usable_count;
static atomic_count selected, bf16_wanted;
static int64_t cache_bytes = 512 << 10; /* where the processor does not say */

void fs_set_cache_bytes(int64_t bytes) { cache_bytes = fs_min(fs_max(bytes, 256 << 10), 2 << 20); }

static void add_bf16_to_last(void (*use)(fs_kernels *)) {
    paired[usable_count - 1] = *usable[usable_count - 1];
    use(&paired[usable_count - 1]);
}

void fs_use_avx2_vnni(fs_kernels *), fs_use_avx512_vnni(fs_kernels *), fs_use_neon_dotprod(fs_kernels *);
void fs_use_neon_i8mm(fs_kernels *);

#if FS_AVX512_VNNI || FS_NEON_DOTPROD
static void add_fused_dot_to_last(void (*use)(fs_kernels *)) {
    static fs_kernels with_fused_dot[3];
    fs_kernels *kernels = &with_fused_dot[usable_count - 1];
    *kernels = *usable[usable_count - 1];
    use(kernels);
    usable[usable_count - 1] = kernels;
}
#endif

#if FS_X86

enum { EAX, EBX, ECX, EDX };

#ifdef _MSC_VER
#include <intrin.h>
static uint32_t cpuid(uint32_t leaf, uint32_t subleaf, int reg) {
    int values[4];
    __cpuidex(values, (int)leaf, (int)subleaf);
    return (uint32_t)values[reg];
}
static uint64_t saved_registers(void) { return _xgetbv(0); }
#else
#include <cpuid.h>
static uint32_t cpuid(uint32_t leaf, uint32_t subleaf, int reg) {
    uint32_t values[4];
    __cpuid_count(leaf, subleaf, values[EAX], values[EBX], values[ECX], values[EDX]);
    return values[reg];
}
static uint64_t saved_registers(void) {
    uint32_t low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return (uint64_t)high << 32 | low;
}
#endif

static bool has_all(uint64_t bits, uint64_t wanted) { return (bits & wanted) == wanted; }

/* Intel describes its caches in leaf 4. AMD's leaf comes second, since some Xeons answer it wrongly. */
static int64_t level2_bytes(void) {
    const uint32_t INTEL_LEAF = 4, AMD_LEAF = 0x80000006;
    for (uint32_t cache = 0; cache < 8 && cpuid(0, 0, EAX) >= INTEL_LEAF; cache++) {
        if ((cpuid(INTEL_LEAF, cache, EAX) >> 5 & 7) != 2) continue;
        int64_t shape = cpuid(INTEL_LEAF, cache, EBX), sets = (int64_t)cpuid(INTEL_LEAF, cache, ECX) + 1;
        return ((shape >> 22) + 1) * ((shape >> 12 & 0x3ff) + 1) * ((shape & 0xfff) + 1) * sets;
    }
    return cpuid(0x80000000, 0, EAX) >= AMD_LEAF ? (int64_t)(cpuid(AMD_LEAF, 0, ECX) >> 16) << 10 : 0;
}

static void detect(void) {
    enum { FMA = 1 << 12, OSXSAVE = 1 << 27, AVX = 1 << 28 };                          /* leaf 1 */
    enum { AVX2 = 1 << 5, AVX512F = 1 << 16, AVX512DQ = 1 << 17, AVX512BW = 1 << 30 }; /* leaf 7 */
    enum { YMM_STATE = 0x06, ZMM_STATE = 0xe6 }; /* registers that the system saves on a switch */
    const uint32_t AVX512VL = 1u << 31;

    int64_t reported = level2_bytes();
    if (reported) fs_set_cache_bytes(reported);

    if (cpuid(0, 0, EAX) < 7 || !has_all(cpuid(1, 0, ECX), FMA | OSXSAVE | AVX)) return;
    uint32_t features = cpuid(7, 0, EBX);
    if (!has_all(features, AVX2) || !has_all(saved_registers(), YMM_STATE)) return;
    usable[usable_count++] = &fs_avx2_kernels;
#if FS_AVX_VNNI
    enum { AVX_VNNI = 1 << 4 }; /* leaf 7, subleaf 1 */
    if (cpuid(7, 0, EAX) >= 1 && has_all(cpuid(7, 1, EAX), AVX_VNNI)) add_fused_dot_to_last(fs_use_avx2_vnni);
#endif
    if (!has_all(features, AVX512F | AVX512DQ | AVX512BW | AVX512VL) || !has_all(saved_registers(), ZMM_STATE)) return;
    usable[usable_count++] = &fs_avx512_kernels;
#if FS_AVX512_VNNI
    enum { AVX512_VNNI = 1 << 11 }; /* leaf 7 */
    if (has_all(cpuid(7, 0, ECX), AVX512_VNNI)) add_fused_dot_to_last(fs_use_avx512_vnni);
#endif
#if FS_AVX512_BF16
    enum { AVX512_BF16 = 1 << 5 }; /* leaf 7, subleaf 1 */
    /* AMD's Zen does a dot product of pairs as quickly as a multiply-add. Intel's is reported to take twice as long or
     * more, which leaves only the cost of rounding. */
    const bool is_amd = cpuid(0, 0, EBX) == 0x68747541; /* "Auth" */
    if (is_amd && cpuid(7, 0, EAX) >= 1 && has_all(cpuid(7, 1, EAX), AVX512_BF16))
        add_bf16_to_last(fs_use_avx512_pairs);
#endif
}

#elif FS_ARM

#ifdef FS_BUILDS_DOTPROD /* on Linux */
#include <sys/auxv.h>
#endif

static void detect(void) {
    usable[usable_count++] = &fs_neon_kernels; /* part of every AArch64 */
#if defined(__ARM_FEATURE_DOTPROD)
    add_fused_dot_to_last(fs_use_neon_dotprod); /* the whole build assumes it, as on a Mac */
#elif FS_NEON_DOTPROD
    enum { DOTPROD = 1 << 20 };
    if (getauxval(AT_HWCAP) & DOTPROD) add_fused_dot_to_last(fs_use_neon_dotprod);
#endif
#if FS_NEON_I8MM
    enum { I8MM = 1 << 13 }; /* every processor that has it also has dotprod */
    if (getauxval(AT_HWCAP2) & I8MM) add_fused_dot_to_last(fs_use_neon_i8mm);
#endif
}

#else
static void detect(void) {}
#endif

void fs_init(void) {
    if (usable_count) return;
    usable[usable_count++] = &fs_scalar_kernels;
    add_bf16_to_last(fs_use_scalar_pairs);
    detect();
    fs_select_isa(usable_count - 1);
    fs_memory_init();
    fs_pool_init();
}

const char *fs_isa_name(int index) { return index >= 0 && index < usable_count ? usable[index]->name : NULL; }
void fs_select_isa(int index) { count_store(&selected, index); }
const char *fs_current_isa(void) { return fs_current_kernels()->name; }
const fs_kernels *fs_current_kernels(void) { return usable[count_load(&selected)]; }
int64_t fs_cache_bytes(void) { return cache_bytes; }

bool fs_has_bf16(void) { return paired[count_load(&selected)].multiply != NULL; }
void fs_want_bf16(bool wanted) { count_store(&bf16_wanted, wanted); }
bool fs_uses_bf16(void) { return fs_paired_kernels() != NULL; }

const fs_kernels *fs_paired_kernels(void) {
    const fs_kernels *kernels = &paired[count_load(&selected)];
    return count_load(&bf16_wanted) && kernels->multiply ? kernels : NULL;
}
