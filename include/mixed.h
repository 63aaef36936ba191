/* Training in mixed precision: float matrices become sides of int16 products as they are needed.
 *
 * `quantize` (integers.h) rounds rows, each with a scale of its own. Here it is columns, which the
 * right side of a product has, and also the transposed left side of a weight's gradient.
 */
#ifndef LF_MIXED_H
#define LF_MIXED_H

#include "integers.h"

/* NEON multiplies as many floats as int16 in a cycle, so there rounding would only add work. */
#if LF_BITS == 32 && !defined(NEON)
#define HAS_MIXED_PRECISION

/* Each input's largest weight, and its inverse. The products multiply an input by the first and
 * its weights by the second, so that what is rounded does not depend on a feature's units. A weight
 * counts as a share of its row's largest, or one large row would set the scales for all. */
static void measure_inputs(char *sizes, char *inverses, lf_matrix weights) {
    const lf_rows rows = {weights.data, weights.depth * sizeof(real)};
    real *size = (real *)sizes;
    for (ptrdiff_t k = 0; k < weights.depth; k += LANES) v_store(size + k, v_zero());
#define WEIGHT_SIZE(r, k) v_abs(v_load_first(row_of(rows, r) + k, weights.depth - k))
    for (ptrdiff_t r = 0; r < weights.gates * weights.units; r++) {
        vec largest = v_splat(1e-37f);
        for (ptrdiff_t k = 0; k < weights.depth; k += LANES)
            largest = v_larger_size(largest, WEIGHT_SIZE(r, k));
        const real share = 1 / largest_lane(largest);
        for (ptrdiff_t k = 0; k < weights.depth; k += LANES)
            v_store(size + k, v_larger_size(v_load(size + k), WEIGHT_SIZE(r, k) * share));
    }
#undef WEIGHT_SIZE
    for (ptrdiff_t k = 0; k < weights.depth; k += LANES)
        v_store((real *)inverses + k, v_keep(v_load(size + k) > 1e-37f, 1 / v_load(size + k)));
}

/* As `level_size` for int16, in each lane. What is not finite gives NaN. */
INLINE vec column_levels(vec largest, vec squares, ptrdiff_t depth) {
    const ivec has_squares = (largest > 1e-15f) & (largest < 1e15f);
    const vec norms = v_select(has_squares, v_sqrt(squares), largest * sqrtf(depth));
    const vec level = v_larger_size(largest * (1.0f / 32767), norms * (1.0f / LONGEST_ROW));
    return v_larger_size(level, v_splat(1e-37f)) + (largest - largest);
}

/* `count` neighbouring strips at once, so that whole cache lines are read and waits overlap. */
INLINE void round_some_columns(const int count, const int has_factors, lf_strips to, lf_strips from,
                               ptrdiff_t depth, const real *factors) {
#define TERM(k, s) \
    (v_load(from.data + (k) * from.depth_stride + s * from.strip_stride) * (has_factors ? factors[k] : 1))
#define WORD(k, s) (to.data + (k) / 2 * to.depth_stride + s * to.strip_stride)
    /* Adding this leaves the nearest integer in the lowest bits. */
    const vec shifter = v_splat(3 << 22);
    vec largest[4], squares[4], inverse[4];
    UNROLLED for (int s = 0; s < count; s++) largest[s] = squares[s] = v_zero();
    for (ptrdiff_t k = 0; k < depth; k++)
        UNROLLED for (int s = 0; s < count; s++) {
            const vec term = TERM(k, s);
            largest[s] = v_larger_size(largest[s], v_abs(term));
            squares[s] = v_fma(term, term, squares[s]);
        }
    UNROLLED for (int s = 0; s < count; s++) {
        const vec level = column_levels(largest[s], squares[s], depth);
        v_store(WORD(depth + 1, s), level);
        inverse[s] = 1 / level;
    }
    for (ptrdiff_t k = 0; k < depth; k += 2)
        UNROLLED for (int s = 0; s < count; s++) {
            uvec word = (uvec)v_fma(TERM(k, s), inverse[s], shifter) & 0xffff;
            if (k + 1 < depth) word |= (uvec)v_fma(TERM(k + 1, s), inverse[s], shifter) << 16;
            v_store(WORD(k, s), (vec)word);
        }
#undef TERM
#undef WORD
}

INLINE void round_all_columns(const int has_factors, lf_strips to, lf_strips from, ptrdiff_t depth,
                              ptrdiff_t strips, const real *factors) {
    while (strips) {
        const int count = strips >= 4 ? 4 : 1;
        if (count == 4) round_some_columns(4, has_factors, to, from, depth, factors);
        else round_some_columns(1, has_factors, to, from, depth, factors);
        to.data += count * to.strip_stride, from.data += count * from.strip_stride;
        strips -= count;
    }
}

/* Each strip becomes words of two int16 down its depth, and then its columns' scales. Any `factors`
 * first multiply the terms, one for each place in the depth. */
static void round_columns(lf_strips to, lf_strips from, ptrdiff_t depth, ptrdiff_t strips,
                          const char *factors) {
    if (factors) round_all_columns(1, to, from, depth, strips, (const real *)factors);
    else round_all_columns(0, to, from, depth, strips, NULL);
}

#endif

#endif
