/* The gradient's norm, and weight updates that clip, decay and step in one pass. */
#ifndef LF_OPTIMIZERS_H
#define LF_OPTIMIZERS_H

#include "rows.h"

INLINE real sum_of_squares(const real *values, ptrdiff_t count, real scale) {
    vec sums[4] = {0};
    ptrdiff_t k = 0;
    for (; k + 4 * LANES <= count; k += 4 * LANES)
        UNROLLED for (int part = 0; part < 4; part++) {
            vec value = v_load(values + k + part * LANES) * scale;
            sums[part] = v_fma(value, value, sums[part]);
        }
    for (; k < count; k += LANES) {
        vec value = v_load_first(values + k, count - k) * scale;
        sums[0] = v_fma(value, value, sums[0]);
    }
    return v_total((sums[0] + sums[1]) + (sums[2] + sums[3]))[0];
}

/* The Euclidean norm of a few thousand values. It is finite even where their squares are not. */
static double norm(const char *values, ptrdiff_t count) {
    const real shrink = BY_DTYPE(0x1p-80f, 0x1p-600);
    real sum = sum_of_squares((const real *)values, count, 1);
    if (isfinite(sum)) return sqrt(sum);
    return sqrt(sum_of_squares((const real *)values, count, shrink)) / shrink;
}

/* An `lf_update` in the kernel's own type. */
typedef struct {
    const real *weights, *gradient;
    real *updated, *means, *squares;
    /* The scale is in two halves, as the factor that clips a huge gradient can be too small for a float. */
    real half_scale, limit, decay, shrink, rate, beta1, beta2, rest1, rest2, epsilon;
} update_terms;

/* `is_plain` leaves out clipping and decay. */
INLINE void update_block(const int rule, const int is_plain, const update_terms *u, ptrdiff_t k,
                         const int count, ptrdiff_t lanes) {
    EACH_OF_BLOCK(v, at, k, count) {
        const vec old = v_load_first(u->weights + at, lanes);
        vec g = v_load_first(u->gradient + at, lanes);
        /* A weight of −∞ bans a transition or a class. It stays, and out of the decay. */
        ivec is_ban = old == v_splat(-INFINITY);
        if (!is_plain) {
            V_IN_REGISTER(is_ban); /* Without it, GCC 12 crashes on the SSE2 build at -O1. */
            g = v_clamp(g * u->half_scale * u->half_scale, -u->limit, u->limit);
            g = v_fma(v_keep(~is_ban, old), v_splat(u->decay), g);
        }
        vec step = g;
        if (rule == LF_MOMENTUM || rule == LF_NESTEROV) {
            vec mean = v_fma(v_load_first(u->means + at, lanes), v_splat(u->beta1), g);
            v_store_first(u->means + at, mean, lanes);
            step = rule == LF_NESTEROV ? v_fma(mean, v_splat(u->beta1), g) : mean;
        } else if (rule == LF_ADAM) {
            vec mean = v_fma(v_load_first(u->means + at, lanes), v_splat(u->beta1), g * u->rest1);
            vec square =
                v_fma(v_load_first(u->squares + at, lanes), v_splat(u->beta2), g * u->rest2 * g);
            v_store_first(u->means + at, mean, lanes);
            v_store_first(u->squares + at, square, lanes);
            step = mean / (v_sqrt(square) + u->epsilon);
        }
        const vec weight = v_fma(step, v_splat(-u->rate), is_plain ? old : old * u->shrink);
        v_store_first(u->updated + at, is_plain ? weight : v_select(is_ban, old, weight), lanes);
    }
}

INLINE void update_by(const int rule, const lf_update *u, ptrdiff_t first, ptrdiff_t last) {
    const update_terms terms = {
        (const real *)u->weights + first, (const real *)u->gradient + first, (real *)u->updated + first,
        rule == LF_DESCENT ? NULL : (real *)u->mean + first,
        rule == LF_ADAM ? (real *)u->square + first : NULL,
        sqrt(u->gradient_scale), u->gradient_limit, u->decay, u->shrink, u->rate,
        u->beta1, u->beta2, 1 - u->beta1, 1 - u->beta2, u->epsilon};
    if (u->gradient_scale == 1 && u->gradient_limit == INFINITY && u->decay == 0 && u->shrink == 1)
        ALONG_ROW(last - first, update_block, rule, 1, &terms);
    else
        ALONG_ROW(last - first, update_block, rule, 0, &terms);
}

static void update(const lf_update *u, ptrdiff_t first, ptrdiff_t last) {
    if (u->rule == LF_ADAM) update_by(LF_ADAM, u, first, last);
    else if (u->rule == LF_NESTEROV) update_by(LF_NESTEROV, u, first, last);
    else if (u->rule == LF_MOMENTUM) update_by(LF_MOMENTUM, u, first, last);
    else update_by(LF_DESCENT, u, first, last);
}

#endif
