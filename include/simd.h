/* The vector vocabulary that every kernel is written in.
 *
 * The compiler's target flags choose the width and LF_BITS chooses the element. Arithmetic and
 * comparisons are the compiler's vector operators; only what they lack is spelled per target.
 */
#ifndef LF_SIMD_H
#define LF_SIMD_H

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#if defined(__clang__)
/* Given a count, Clang unrolls before inlining reveals the bounds, and leaves tiles in memory. */
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif

#if LF_BITS == 32
typedef float real;
typedef int32_t lane_int;
#define BY_DTYPE(float32, float64) float32
#else
typedef double real;
typedef int64_t lane_int;
#define BY_DTYPE(float32, float64) float64
#endif

#if defined(LF_PORTABLE) /* AVX-512's sizes in plain C, to test them on any processor. */
#define VECTOR_BYTES 64
#define VECTOR_REGISTERS 32
#elif defined(__AVX512F__)
#define VECTOR_BYTES 64
#define VECTOR_REGISTERS 32
#define X86(name) BY_DTYPE(_mm512_##name##_ps, _mm512_##name##_pd)
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#define VECTOR_REGISTERS 16
#define X86(name) BY_DTYPE(_mm256_##name##_ps, _mm256_##name##_pd)
#elif defined(__SSE2__)
#define VECTOR_BYTES 16
#define VECTOR_REGISTERS 16
#define X86(name) BY_DTYPE(_mm_##name##_ps, _mm_##name##_pd)
#elif defined(__aarch64__)
#define VECTOR_BYTES 16
#define VECTOR_REGISTERS 32
#define NEON(name) BY_DTYPE(name##_f32, name##_f64)
#else
#define VECTOR_BYTES 16
#define VECTOR_REGISTERS 16
#endif

#if defined(X86)
#include <immintrin.h>
#elif defined(NEON)
#include <arm_neon.h>
#endif

#define LANES (VECTOR_BYTES * 8 / LF_BITS)

#if LANES == 16
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), \
                     f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#elif LANES == 8
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#elif LANES == 4
#define EACH_LANE(f) f(0), f(1), f(2), f(3)
#else
#define EACH_LANE(f) f(0), f(1)
#endif

typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
/* What a comparison gives: all ones or all zeros in each lane. */
typedef lane_int ivec __attribute__((vector_size(VECTOR_BYTES)));
/* For arithmetic on the lanes' bits, which may wrap. */
typedef BY_DTYPE(uint32_t, uint64_t) uvec __attribute__((vector_size(VECTOR_BYTES)));

/* Lane l of the result is lane index(l) of a followed by b. */
#if defined(__clang__)
#define V_SHUFFLE(a, b, index) __builtin_shufflevector(a, b, EACH_LANE(index))
#else
#define V_SHUFFLE(a, b, index) __builtin_shuffle(a, b, (ivec){EACH_LANE(index)})
#endif

/* Keeps the compiler from loading a value again for each of its uses. */
#if defined(X86)
#define V_IN_REGISTER(value) __asm__("" : "+v"(value))
#elif defined(NEON)
#define V_IN_REGISTER(value) __asm__("" : "+w"(value))
#else
#define V_IN_REGISTER(value) (void)(value)
#endif

INLINE ptrdiff_t smaller(ptrdiff_t a, ptrdiff_t b) { return a < b ? a : b; }

INLINE vec v_zero(void) { return (vec){0}; }
INLINE vec v_splat(real value) { return value - v_zero(); }

#define LANE_ITSELF(lane) lane
INLINE ivec v_lane_numbers(void) { return (ivec){EACH_LANE(LANE_ITSELF)}; }
INLINE ivec v_first_lanes(ptrdiff_t count) { return v_lane_numbers() < (lane_int)count; }

INLINE vec v_select(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}
INLINE vec v_keep(ivec mask, vec value) { return (vec)(mask & (ivec)value); }
INLINE vec v_abs(vec x) { return v_keep(~(ivec)v_splat(-0.0f), x); }

#if (defined(X86) && VECTOR_BYTES > 16) || defined(NEON)
#define HAS_FMA 1
#else
#define HAS_FMA 0
#endif

/* a·b + c. Contraction is off, so this is the only place where a product is not rounded. */
INLINE vec v_fma(vec a, vec b, vec c) {
#if defined(X86) && HAS_FMA
    return X86(fmadd)(a, b, c);
#elif defined(NEON)
    return NEON(vfmaq)(c, a, b);
#else
    return a * b + c;
#endif
}

/* A NaN in x survives these three. */
INLINE vec v_at_most(vec x, vec high) {
#if defined(X86)
    return X86(min)(high, x);
#elif defined(NEON)
    return NEON(vminq)(high, x);
#else
    return v_select(high < x, high, x);
#endif
}
INLINE vec v_at_least(vec x, vec low) {
#if defined(X86)
    return X86(max)(low, x);
#elif defined(NEON)
    return NEON(vmaxq)(low, x);
#else
    return v_select(low > x, low, x);
#endif
}
INLINE vec v_clamp(vec x, real low, real high) {
    return v_at_most(v_at_least(x, v_splat(low)), v_splat(high));
}

INLINE vec v_sqrt(vec x) {
#if defined(X86)
    return X86(sqrt)(x);
#elif defined(NEON)
    return NEON(vsqrtq)(x);
#else
    for (int lane = 0; lane < LANES; lane++) x[lane] = BY_DTYPE(sqrtf, sqrt)(x[lane]);
    return x;
#endif
}

/* The sum of the lanes, in every lane. */
#define LANE_XOR_1(lane) (lane ^ 1)
#define LANE_XOR_2(lane) (lane ^ 2)
#define LANE_XOR_4(lane) (lane ^ 4)
#define LANE_XOR_8(lane) (lane ^ 8)
INLINE vec v_total(vec x) {
#if LANES > 8
    x += V_SHUFFLE(x, x, LANE_XOR_8);
#endif
#if LANES > 4
    x += V_SHUFFLE(x, x, LANE_XOR_4);
#endif
#if LANES > 2
    x += V_SHUFFLE(x, x, LANE_XOR_2);
#endif
    return x + V_SHUFFLE(x, x, LANE_XOR_1);
}

/* Loads and stores need no alignment. */
INLINE vec v_load(const void *from) {
    vec value;
    memcpy(&value, from, sizeof value);
    return value;
}
INLINE void v_store(void *to, vec value) { memcpy(to, &value, sizeof value); }

/* The first `count` (at least 1) elements, or a whole vector if there are as many; zeros follow. */
INLINE vec v_load_first(const void *from, ptrdiff_t count) {
    if (count >= LANES) return v_load(from);
#if defined(X86) && VECTOR_BYTES == 64
    return X86(maskz_loadu)((1u << count) - 1, from);
#elif defined(X86) && VECTOR_BYTES == 32
    return X86(maskload)((const real *)from, (__m256i)v_first_lanes(count));
#else
    vec value = v_zero();
    for (int lane = 0; lane < count; lane++) value[lane] = ((const real *)from)[lane];
    return value;
#endif
}
INLINE void v_store_first(void *to, vec value, ptrdiff_t count) {
    if (count >= LANES) {
        v_store(to, value);
        return;
    }
#if defined(X86) && VECTOR_BYTES == 64
    X86(mask_storeu)(to, (1u << count) - 1, value);
#else
    /* AVX2's masked store is microcoded on AMD, and slower than this. */
    UNROLLED for (int lane = 0; lane < LANES - 1; lane++)
        if (lane < count) ((real *)to)[lane] = value[lane];
#endif
}

/* Most shuffles stay within 16 bytes, which is cheap on every instruction set. */
#define QUAD (16 * 8 / LF_BITS)
#define QUADS (LANES / QUAD)
#define ZIP_LOW(lane) (lane / QUAD * QUAD + lane % QUAD / 2 + lane % 2 * LANES)
#define ZIP_HIGH(lane) (ZIP_LOW(lane) + QUAD / 2)
#define ZIP_QUADS_LOW(lane) (lane / QUAD / 2 * QUAD + lane % QUAD + lane / QUAD % 2 * LANES)
#define ZIP_QUADS_HIGH(lane) (ZIP_QUADS_LOW(lane) + LANES / 2)

/* First each block of QUAD × QUAD in its place, and then the blocks among each other. */
INLINE void v_transpose(vec square[LANES]) {
    vec zipped[LANES];
    UNROLLED for (int round = 1; round < QUAD; round *= 2) {
        UNROLLED for (int row = 0; row < LANES; row += 2) {
            const int first = row / QUAD * QUAD + row % QUAD / 2;
            zipped[row] = V_SHUFFLE(square[first], square[first + QUAD / 2], ZIP_LOW);
            zipped[row + 1] = V_SHUFFLE(square[first], square[first + QUAD / 2], ZIP_HIGH);
        }
        UNROLLED for (int row = 0; row < LANES; row++) square[row] = zipped[row];
    }
#if QUADS > 1
    UNROLLED for (int round = 1; round < QUADS; round *= 2) {
        UNROLLED for (int row = 0; row < LANES / 2; row++) {
            const int first = row / QUAD * 2 * QUAD + row % QUAD;
            zipped[first] = V_SHUFFLE(square[row], square[row + LANES / 2], ZIP_QUADS_LOW);
            zipped[first + QUAD] = V_SHUFFLE(square[row], square[row + LANES / 2], ZIP_QUADS_HIGH);
        }
        UNROLLED for (int row = 0; row < LANES; row++) square[row] = zipped[row];
    }
#endif
}

#endif
