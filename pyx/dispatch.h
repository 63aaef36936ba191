/* The kernel tables that this CPU can run. setup.py builds the same list. */
#ifndef LF_DISPATCH_H
#define LF_DISPATCH_H

#include "kernels.h"

typedef struct {
    const lf_kernels *float32, *float64;
} lf_isa;

#define LF_MAX_ISAS 3
#define OFFER(isa)                                                  \
    do {                                                            \
        extern const lf_kernels lf_##isa##_float32, lf_##isa##_float64; \
        found[count++] = (lf_isa){&lf_##isa##_float32, &lf_##isa##_float64}; \
    } while (0)

/* Fills `found`, slowest first, and returns how many there are. */
static int lf_supported_isas(lf_isa *found) {
    int count = 0;
#if defined(LF_PORTABLE)
    OFFER(portable);
#elif defined(__aarch64__)
    OFFER(neon);
#elif defined(__x86_64__)
    OFFER(baseline);
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) OFFER(avx2);
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw"))
        OFFER(avx512);
#else
    OFFER(baseline);
#endif
    return count;
}

#endif
