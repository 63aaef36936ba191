/* The gradient's norm, and weight updates that clip, decay and step in one pass. */
#ifndef LF_OPTIMIZERS_H
#define LF_OPTIMIZERS_H

#include "kernels.h"
#include "simd.h"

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

INLINE void update_by(const int rule, const lf_update u, ptrdiff_t first, ptrdiff_t last) {
    /* In two halves, as the factor that clips a huge gradient can be too small for a float. */
    const real half_scale = sqrt(u.gradient_scale), limit = u.gradient_limit;
    const real beta1 = u.beta1, beta2 = u.beta2, rest1 = 1 - u.beta1, rest2 = 1 - u.beta2;
    real *means = (real *)u.mean, *squares = (real *)u.square;
    for (ptrdiff_t k = first; k < last; k += LANES) {
        ptrdiff_t count = last - k;
        const vec old = v_load_first((const real *)u.weights + k, count);
        /* A weight of −∞ bans a transition or a class. It stays, and out of the arithmetic. */
        ivec is_ban = old == v_splat(-INFINITY);
        V_IN_REGISTER(is_ban); /* Without it, GCC 12 crashes on the SSE2 build at -O1. */
        vec weight = v_keep(~is_ban, old);
        vec g = v_load_first((const real *)u.gradient + k, count) * half_scale * half_scale;
        vec step = g = v_fma(weight, v_splat(u.decay), v_clamp(g, -limit, limit));
        if (rule == LF_MOMENTUM || rule == LF_NESTEROV) {
            vec mean = v_fma(v_load_first(means + k, count), v_splat(beta1), g);
            v_store_first(means + k, mean, count);
            step = rule == LF_NESTEROV ? v_fma(mean, v_splat(beta1), g) : mean;
        } else if (rule == LF_ADAM) {
            vec mean = v_fma(v_load_first(means + k, count), v_splat(beta1), g * rest1);
            vec square = v_fma(v_load_first(squares + k, count), v_splat(beta2), g * rest2 * g);
            v_store_first(means + k, mean, count);
            v_store_first(squares + k, square, count);
            step = mean / (v_sqrt(square) + (real)u.epsilon);
        }
        weight = v_fma(step, v_splat(-u.rate), weight * (real)u.shrink);
        v_store_first((real *)u.updated + k, v_select(is_ban, old, weight), count);
    }
}

static void update(const lf_update *u, ptrdiff_t first, ptrdiff_t last) {
    if (u->rule == LF_ADAM) update_by(LF_ADAM, *u, first, last);
    else if (u->rule == LF_NESTEROV) update_by(LF_NESTEROV, *u, first, last);
    else if (u->rule == LF_MOMENTUM) update_by(LF_MOMENTUM, *u, first, last);
    else update_by(LF_DESCENT, *u, first, last);
}

#endif
