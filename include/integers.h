/* What integer products add to the vector vocabulary, and rounding their left side.
 *
 * A float32 lane holds a "word" of two int16 or four int8, so integer products have the layout and
 * the tiles of float32 ones, and count their depth in words. The limits below and those on weights
 * (lstmfast/cells/levels.py) keep every sum exact.
 */
#ifndef LF_INTEGERS_H
#define LF_INTEGERS_H

#include "kernels.h"
#include "rows.h"

/* Without VNNI, x86 adds each two products of bytes in 16 bits, which raised weights would overflow.
 * So a word on the left is split in two: the sizes of its levels, and bits to flip in the weights.
 * For a level a ≥ 0, flipping the top bit lowers a weight to w again. For a < 0, flipping the other
 * seven gives −w − 1, so the product is |a| short of a · w. The row's correction makes that up. */
#define IS_SPLIT(kind) (BYTE_OFFSET && (kind) == LF_INT8)

/* A number or a word of the left side, in every lane. */
typedef struct {
    vec value, flips;
} factor;

#if LF_BITS == 32

INLINE vec v_splat_word(const char *word) {
    return (vec)(*(const int32_t *)word - (ivec){0});
}

/* A row's Euclidean norm in int16. With rounding it stays under √2³¹, as each row of weights does. */
#define LONGEST_ROW 46000
#define HALF_ROOT 0.70710678f

/* x86 multiplies unsigned bytes by signed ones, so the weights are raised by this. */
#if defined(X86) && VECTOR_BYTES > 16
#define BYTE_OFFSET 128
#else
#define BYTE_OFFSET 0
#endif

#if defined(X86) && VECTOR_BYTES == 64
#define X86_INTEGER(name, a, b) (ivec)_mm512_##name((__m512i)(a), (__m512i)(b))
#define DOT(instruction) instruction " %1, %2, %0" : "+v"(sums) : "v"(left), "v"(right)
#elif defined(X86) && VECTOR_BYTES == 32
#define X86_INTEGER(name, a, b) (ivec)_mm256_##name((__m256i)(a), (__m256i)(b))
#define DOT(instruction) "%{vex%} " instruction " %1, %2, %0" : "+x"(sums) : "x"(left), "x"(right)
#elif defined(X86)
#define X86_INTEGER(name, a, b) (ivec)_mm_##name((__m128i)(a), (__m128i)(b))
#endif

typedef int16_t halves __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t unsigned_halves __attribute__((vector_size(VECTOR_BYTES)));

#if defined(NEON)
INLINE uint8x16_t evens_then_odds(vec pairs) {
    const uint8x16_t order = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
    return vqtbl1q_u8((uint8x16_t)pairs, order);
}
#endif

/* Adds to each lane the products of its two int16. The sums are typed as floats, so with intrinsics
 * GCC would copy or spill them at every turn of a loop. */
INLINE vec v_add_pairs(vec sums, vec left, vec right) {
#if defined(X86) && VECTOR_BYTES > 16
    __asm__("vpaddd %1, %0, %0" : "+v"(sums) : "v"(X86_INTEGER(madd_epi16, left, right)));
    return sums;
#elif defined(X86)
    __asm__("paddd %1, %0" : "+x"(sums) : "x"(X86_INTEGER(madd_epi16, left, right)));
    return sums;
#elif defined(NEON)
    __asm__("smlal %0.4s, %1.4h, %2.4h\n\tsmlal2 %0.4s, %1.8h, %2.8h"
            : "+&w"(sums) : "w"(evens_then_odds(left)), "w"(evens_then_odds(right)));
    return sums;
#else
    ivec low = ((ivec)((uvec)left << 16) >> 16) * ((ivec)((uvec)right << 16) >> 16);
    /* Sums may wrap on the way to a total that fits. */
    return (vec)((uvec)sums + (uvec)low + (uvec)(((ivec)left >> 16) * ((ivec)right >> 16)));
#endif
}

/* Adds to each lane the products of its four int8. */
INLINE vec v_add_quads(vec sums, factor left, vec right) {
#if BYTE_OFFSET
    ivec pairs = X86_INTEGER(maddubs_epi16, left.value, (ivec)right ^ (ivec)left.flips);
    return v_add_pairs(sums, (vec)pairs, (vec)((halves){0} + 1));
#elif defined(NEON)
    int8x16_t a = (int8x16_t)left.value, b = (int8x16_t)right;
    int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
    __asm__("sadalp %0.4s, %1.8h" : "+w"(sums) : "w"(pairs));
    return sums;
#else
#define EVEN_BYTES(x) (vec)((halves)((unsigned_halves)(x) << 8) >> 8)
#define ODD_BYTES(x) (vec)((halves)(x) >> 8)
    sums = v_add_pairs(sums, EVEN_BYTES(left.value), EVEN_BYTES(right));
    return v_add_pairs(sums, ODD_BYTES(left.value), ODD_BYTES(right));
#endif
}

/* The dot-product instructions are spelled out, since the table is built for CPUs without them.
 * setup.py defines LF_NO_DOT for an assembler that does not know them. */
#if defined(LF_NO_DOT)
#define HAS_INT16_DOT 0
#define HAS_INT8_DOT 0
#elif defined(DOT)
#define HAS_INT16_DOT 1
#define HAS_INT8_DOT 1
#elif defined(NEON) && defined(__ARM_FEATURE_DOTPROD)
#define SDOT "sdot"
#define HAS_INT16_DOT 0
#define HAS_INT8_DOT 1
#elif defined(NEON) && !defined(__clang__) /* Clang 14 ignores the directive. */
#define SDOT ".arch armv8.2-a+dotprod\n\tsdot"
#define HAS_INT16_DOT 0
#define HAS_INT8_DOT 1
#else
#define HAS_INT16_DOT 0
#define HAS_INT8_DOT 0
#endif

INLINE vec v_add_words(const int kind, vec sums, factor word, vec right) {
    const vec left = word.value;
    if (kind == LF_INT16) return v_add_pairs(sums, left, right);
    if (kind == LF_INT8) return v_add_quads(sums, word, right);
#if HAS_INT16_DOT
    if (kind == LF_INT16_DOT) __asm__(DOT("vpdpwssd"));
    else __asm__(DOT("vpdpbusd"));
#elif HAS_INT8_DOT
    __asm__(SDOT " %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(right), "w"(left[0]));
#endif
    return sums;
}

INLINE vec v_from_integers(vec sums) { return __builtin_convertvector((ivec)sums, vec); }

/* Of values without a sign, by their bits, so that NaN is the largest. */
INLINE vec v_larger_size(vec a, vec b) {
#if BYTE_OFFSET
    return (vec)X86_INTEGER(max_epi32, a, b);
#else
    return v_select((ivec)a > (ivec)b, a, b);
#endif
}

INLINE real largest_lane(vec x) {
#if LANES > 8
    x = v_larger_size(x, V_SHUFFLE(x, x, LANE_XOR_8));
#endif
#if LANES > 4
    x = v_larger_size(x, V_SHUFFLE(x, x, LANE_XOR_4));
#endif
    x = v_larger_size(x, V_SHUFFLE(x, x, LANE_XOR_2));
    return v_larger_size(x, V_SHUFFLE(x, x, LANE_XOR_1))[0];
}

/* The least value of one level with which a row fits. Infinity and NaN pass through. */
INLINE real level_size(const int bytes, vec sizes, vec squares, ptrdiff_t width) {
    const real largest = largest_lane(sizes), tiny = 1e-37f;
    real level = largest * (bytes == 1 ? 1.0f / 127 : 1.0f / 32767);
    if (bytes == 2) {
        /* Outside this range the squares may have overflowed or vanished. */
        real by_norm = largest > 1e-15f && largest < 1e15f
                           ? sqrtf(v_total(squares)[0]) * (1.0f / LONGEST_ROW)
                           : largest * (sqrtf(width) / LONGEST_ROW);
        if (level < by_norm) level = by_norm;
    }
    return level < tiny ? tiny : level;
}

/* Up to three rounds of Hadamard's butterflies, on `count` vectors that lie `reach` apart. A vector
 * without a partner sits a round out, so this is a rotation for any count. */
INLINE void mix_vectors(const int count, real *first, ptrdiff_t reach) {
    vec v[8];
    real scale = 1;
    UNROLLED for (int i = 0; i < count; i++) v[i] = v_load(first + i * reach);
    UNROLLED for (int round = 0; round < 3; round++) {
        const int gap = 1 << round;
        if (gap >= count) break;
        UNROLLED for (int pair = 0; pair < 4; pair++) {
            const int i = pair / gap * 2 * gap + pair % gap;
            if (i + gap < count) {
                const vec low = v[i];
                v[i] += v[i + gap], v[i + gap] = low - v[i + gap];
            } else if (i < count) {
                v[i] *= 2 * HALF_ROOT;
            }
        }
        scale *= HALF_ROOT;
    }
    UNROLLED for (int i = 0; i < count; i++) v_store(first + i * reach, v[i] * scale);
}

/* Spreads a large value over the row's blocks. The weights have been given the same rotation, so
 * the sums are unchanged. */
INLINE void mix(real *row, ptrdiff_t width) {
    for (ptrdiff_t reach = LF_MIXED_BLOCK; reach < width; reach *= 8)
        for (ptrdiff_t start = 0; start + reach < width; start += 8 * reach)
            for (ptrdiff_t k = start; k < start + reach; k += LANES) {
#define MIX(count) if (k + (count - 1) * reach < width) mix_vectors(count, row + k, reach); else
                MIX(8) MIX(7) MIX(6) MIX(5) MIX(4) MIX(3) MIX(2) break;
#undef MIX
            }
}

INLINE real level_of_row(const int bytes, const real *row, ptrdiff_t width) {
    vec sizes = v_zero(), squares = v_zero();
    for (ptrdiff_t k = 0; k < width; k += LANES) {
        vec value = v_load(row + k);
        sizes = v_larger_size(sizes, v_abs(value));
        if (bytes == 2) squares = v_fma(value, value, squares);
    }
    return level_size(bytes, sizes, squares, width);
}

/* One vector's worth of int8 levels, as split words. */
INLINE void store_split(char *to, const void *levels) {
#if BYTE_OFFSET
    __m128i a = LANES == 16 ? _mm_loadu_si128(levels) : _mm_loadl_epi64(levels);
    __m128i sizes = _mm_abs_epi8(a);
    __m128i flips = _mm_cmplt_epi8(a, _mm_setzero_si128()) ^ _mm_set1_epi8(-128);
    _mm_storeu_si128((void *)to, _mm_unpacklo_epi32(sizes, flips));
    if (LANES == 16) _mm_storeu_si128((void *)(to + 16), _mm_unpackhi_epi32(sizes, flips));
#else
    (void)to, (void)levels;
#endif
}

INLINE void round_row(const int bytes, const int split, char *to, const real *row, ptrdiff_t width,
                      real level) {
    typedef int8_t int8_lanes __attribute__((vector_size(LANES)));
    typedef int16_t int16_lanes __attribute__((vector_size(2 * LANES)));
    /* Adding this leaves the nearest integer in the lowest bits. */
    const vec shifter = v_splat(3 << 22), inverse = v_splat(1 / level);
    vec sum = v_zero();
    for (ptrdiff_t k = 0; k < width; k += LANES) {
        vec rounded = v_fma(v_load(row + k), inverse, shifter);
        /* GCC narrows by halves in vectors, but by quarters lane by lane. */
        int16_lanes wide = __builtin_convertvector((ivec)rounded, int16_lanes);
        int8_lanes narrow = __builtin_convertvector(wide, int8_lanes);
        if (split) store_split(to + 2 * k, &narrow);
        else memcpy(to + k * bytes, bytes == 1 ? (void *)&narrow : &wide, LANES * bytes);
        sum += split ? v_at_most(rounded - shifter, v_zero()) : rounded - shifter;
    }
    real *end = (real *)(to + width * (bytes + split));
    /* What is not finite has no levels, and spoils its own row alone. */
    end[0] = level + (level - level);
    if (bytes == 1 && BYTE_OFFSET != 0) {
        /* Exact, as it is below 2²³. */
        const real total = v_total(sum)[0];
        *(int32_t *)(end + 1) = fabsf(total) < 1 << 23 ? (int)total * (split ? -1 : -BYTE_OFFSET) : 0;
    }
}

/* Each stage takes a few rows before the next begins, so that their waits overlap. */
INLINE void quantize_rows(const int bytes, const int split, const lf_rounding *rounding) {
    const lf_rounding q = *rounding;
    const real *scales = (const real *)q.column_scales;
    const ptrdiff_t padded = q.words * 4 / bytes;
    const lf_rows scaled = {q.spare, (padded + LANES - 1) / LANES * VECTOR_BYTES};
    for (ptrdiff_t first = 0; first < q.rows; first += LF_ROUNDED_TOGETHER) {
        const ptrdiff_t count = smaller(q.rows - first, LF_ROUNDED_TOGETHER);
        real levels[LF_ROUNDED_TOGETHER];
        for (ptrdiff_t r = 0; r < count; r++) {
            const real *from = row_of(q.source, first + r);
            real *to = row_of(scaled, r);
            ptrdiff_t k = 0;
#define SCALED(x) (scales ? (x) * v_load(scales + k) : (x))
            for (; k + LANES <= q.width; k += LANES) v_store(to + k, SCALED(v_load(from + k)));
            for (; k < padded; k += LANES)
                v_store(to + k, k < q.width ? SCALED(v_load_first(from + k, q.width - k)) : v_zero());
#undef SCALED
        }
        for (ptrdiff_t r = 0; r < count && bytes == 1; r++) mix(row_of(scaled, r), padded);
        for (ptrdiff_t r = 0; r < count; r++)
            levels[r] = level_of_row(bytes, row_of(scaled, r), padded);
        for (ptrdiff_t r = 0; r < count; r++)
            round_row(bytes, split, (char *)row_of(q.target, first + r), row_of(scaled, r), padded,
                      levels[r]);
    }
}

#else
/* Integer products give float32, so the float64 table never reaches these. */
#define BYTE_OFFSET 0
#define v_splat_word(word) v_zero()
#define v_add_words(kind, sums, word, right) (sums)
#define v_from_integers(sums) (sums)
#define HAS_INT16_DOT 0
#define HAS_INT8_DOT 0
#endif

#define IS_BUILT(kind)                                                     \
    (kind == LF_INT16_DOT ? HAS_INT16_DOT : kind == LF_INT8_DOT ? HAS_INT8_DOT \
                                          : kind == LF_FLOATS || LF_BITS == 32)

INLINE int built_kind(int kind) { return IS_BUILT(kind) ? kind : kind - LF_DOT; }

#if LF_BITS == 32
/* A row has a scale of its own, so its neighbours cannot change its result. */
static void quantize(const lf_rounding *rounding) {
    const int kind = built_kind(rounding->kind);
    if (IS_SPLIT(kind)) quantize_rows(1, 1, rounding);
    else if (kind == LF_INT8 || kind == LF_INT8_DOT) quantize_rows(1, 0, rounding);
    else quantize_rows(2, 0, rounding);
}
#endif

#endif
