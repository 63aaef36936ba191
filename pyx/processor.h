/* The processor's float mode, its hint for waiting loops, its caches, and the clocks. */
#ifndef LF_PROCESSOR_H
#define LF_PROCESSOR_H

#include <stdint.h>
#include <time.h>
#include <unistd.h>

/* Kernels round to nearest, trap nothing and flush denormals, whatever the host has set.
 * LF_KERNEL_MODE gives that mode from the host's. */
#if defined(__SSE2__)
#include <xmmintrin.h>
/* The record of past exceptions stays, since raising one afresh is slow. */
#define LF_KERNEL_MODE(host) (((host) & _MM_EXCEPT_MASK) | _MM_MASK_MASK | 0x8040)
static inline uint64_t lf_float_mode(void) { return _mm_getcsr(); }
static inline void lf_set_float_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }
static inline void lf_relax(void) { _mm_pause(); }
#elif defined(__aarch64__)
#define LF_KERNEL_MODE(host) (1u << 24)
static inline uint64_t lf_float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static inline void lf_set_float_mode(uint64_t mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}
/* `yield` takes no time on cores without SMT. This drains the pipeline, which is a short wait. */
static inline void lf_relax(void) { __asm__ volatile("isb"); }
#else
#include <fenv.h>
/* Standard C can set only the rounding. */
#define LF_KERNEL_MODE(host) FE_TONEAREST
static inline uint64_t lf_float_mode(void) { return fegetround(); }
static inline void lf_set_float_mode(uint64_t mode) { fesetround((int)mode); }
static inline void lf_relax(void) {}
#endif

/* Of a core's data cache at level 1 or 2, or a usual size where the system does not say. */
static inline long lf_cache_bytes(int level) {
    long reported = 0;
#ifdef _SC_LEVEL2_CACHE_SIZE
    reported = sysconf(level == 1 ? _SC_LEVEL1_DCACHE_SIZE : _SC_LEVEL2_CACHE_SIZE);
#endif
    return reported > 0 ? reported : level == 1 ? 32 << 10 : 1 << 20;
}

#define LF_MICROSECOND INT64_C(1000)
#define LF_MILLISECOND INT64_C(1000000)
#define LF_SECOND INT64_C(1000000000)

static inline int64_t lf_read_clock(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * LF_SECOND + now.tv_nsec;
}

static inline int64_t lf_nanoseconds(void) { return lf_read_clock(CLOCK_MONOTONIC); }

#endif
