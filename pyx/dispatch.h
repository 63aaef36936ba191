/* The kernel tables that this CPU can run. setup.py builds the same list. */
#ifndef LF_DISPATCH_H
#define LF_DISPATCH_H

#include "kernels.h"

typedef struct {
    const lf_kernels *float32, *float64;
    /* Whether the CPU also has dot products of integers at this width. */
    int has_dot;
} lf_isa;

#define LF_MAX_ISAS 3
#define OFFER(isa, has_dot)                                             \
    do {                                                            \
        extern const lf_kernels lf_##isa##_float32, lf_##isa##_float64; \
        found[count++] = (lf_isa){&lf_##isa##_float32, &lf_##isa##_float64, has_dot}; \
    } while (0)

#if defined(__x86_64__) && !defined(LF_PORTABLE)
#include <cpuid.h>

static int lf_has_vnni(int vector_bytes) {
    unsigned a, b, c, d;
    if (vector_bytes == 64) return __get_cpuid_count(7, 0, &a, &b, &c, &d) && c >> 11 & 1;
    return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
}
#elif defined(__ARM_FEATURE_DOTPROD) /* As on every Mac with an Arm processor. */
#define lf_has_sdot() 1
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#define lf_has_sdot() ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0)
#else
#define lf_has_sdot() 0
#endif

/* Fills `found`, slowest first, and returns how many there are. */
static int lf_supported_isas(lf_isa *found) {
    int count = 0;
#if defined(LF_PORTABLE)
    OFFER(portable, 0);
#elif defined(__aarch64__)
    OFFER(neon, lf_has_sdot());
#elif defined(__x86_64__)
    OFFER(baseline, 0);
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        OFFER(avx2, lf_has_vnni(32));
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw"))
        OFFER(avx512, lf_has_vnni(64));
#else
    OFFER(baseline, 0);
#endif
    return count;
}

#endif
