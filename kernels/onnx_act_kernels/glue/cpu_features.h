/* Whether this processor has what the kernels were compiled for. Include kernels.h first. */
#ifndef OA_CPU_FEATURES_H
#define OA_CPU_FEATURES_H

static inline int oa_has_all(unsigned long word, unsigned long bits) { return (word & bits) == bits; }

#if defined(__x86_64__)
#include <cpuid.h>

static inline int oa_cpu_supported(void) {
    unsigned a, b, c, d, basic, extended = 0, amd = 0, saved = 0;
    __cpuid(1, a, b, basic, d);
    if (__get_cpuid_count(7, 0, &a, &b, &c, &d)) extended = b;
    if (__get_cpuid(0x80000001, &a, &b, &c, &d)) amd = c;
    if (basic & bit_OSXSAVE) __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0)); /* registers the system preserves */
    int supported = oa_has_all(basic, bit_SSE3 | bit_SSSE3 | bit_SSE4_1 | bit_SSE4_2 | bit_POPCNT);
#ifdef OA_NEEDS_AVX2
    supported &= oa_has_all(basic, bit_AVX | bit_FMA | bit_F16C | bit_MOVBE) && oa_has_all(saved, 0x6) &&
                 oa_has_all(extended, bit_AVX2 | bit_BMI | bit_BMI2) && oa_has_all(amd, bit_LZCNT);
#endif
#ifdef OA_NEEDS_AVX512F
    supported &= oa_has_all(extended, bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | bit_AVX512VL) &&
                 oa_has_all(saved, 0xE0);
#endif
    (void)extended, (void)amd;
    return supported;
}

#elif defined(__linux__)
unsigned long getauxval(unsigned long);

static inline int oa_cpu_supported(void) {
    unsigned long present = getauxval(16 /* AT_HWCAP */);
#if defined(__arm__)
    return oa_has_all(present, 1 << 12 /* NEON */ | 1 << 16 /* VFPv4 */);
#elif defined(__riscv)
    return oa_has_all(present, 1 << ('V' - 'A'));
#elif defined(OA_NEEDS_FULLFP16)
    return oa_has_all(present, 1 << 9 /* FPHP */ | 1 << 10 /* ASIMDHP */);
#else
    return oa_has_all(present, 1 << 1 /* ASIMD */);
#endif
}

#else
/* Arm macOS and Windows always have NEON, and a WebAssembly engine without SIMD refuses the whole module. */
static inline int oa_cpu_supported(void) { return 1; }
#endif

#endif
