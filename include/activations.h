/* exp, tanh and the activations made from them. NaN stays NaN throughout. */
#ifndef LF_ACTIVATIONS_H
#define LF_ACTIVATIONS_H

#include "kernels.h"
#include "simd.h"

#define MANTISSA_BITS BY_DTYPE(23, 52)
#define EXPONENT_BIAS BY_DTYPE(127, 1023)

/* exp(x) = power · (1 + result), for an x whose exp is a normal number. */
INLINE vec v_exp_parts(vec x, vec *power) {
    /* Adding this leaves round(x / ln 2) + bias in the lowest bits. */
    const real shifter = (real)(3LL << (MANTISSA_BITS - 1)) + EXPONENT_BIAS;
    const real ln2_high = 0.693359375, ln2_low = -2.1219444005469058e-4;
    vec shifted = v_fma(x, v_splat(1.4426950408889634), v_splat(shifter));
    vec halvings = shifted - shifter;
    vec r = v_fma(halvings, v_splat(-ln2_low), v_fma(halvings, v_splat(-ln2_high), x));
    typedef BY_DTYPE(uint32_t, uint64_t) bits __attribute__((vector_size(VECTOR_BYTES)));
    *power = (vec)((bits)shifted << MANTISSA_BITS);

    /* Taylor's series, with odd and even terms apart to halve the chain of dependent steps. */
    static const real inverse_factorial[] = {
        1, 1, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320, 1. / 362880,
        1. / 3628800, 1. / 39916800, 1. / 479001600, 1. / 6227020800};
    const int degree = BY_DTYPE(7, 13);
    vec square = r * r;
    vec odd = v_splat(inverse_factorial[degree]), even = v_splat(inverse_factorial[degree - 1]);
    UNROLLED for (int term = degree - 2; term > 1; term -= 2) {
        odd = v_fma(odd, square, v_splat(inverse_factorial[term]));
        even = v_fma(even, square, v_splat(inverse_factorial[term - 1]));
    }
    return v_fma(v_fma(odd, r, even), square, r);
}

/* Gives 0 where exp would be denormal, and saturates a little below the largest number. */
INLINE vec v_exp(vec x) {
    const real limit = BY_DTYPE(87, 708);
    vec power, rest = v_exp_parts(v_clamp(x, -limit, limit), &power);
    return v_keep(~(x < -limit), v_fma(power, rest, power));
}

/* scale · tanh(slope · x), which reaches ±scale exactly and never passes it. Both factors are
 * powers of two known when compiling, so they fold into the constants. */
INLINE vec v_scaled_tanh(vec x, const real slope, const real scale) {
#if LF_BITS == 32
    /* From tools/fit_tanh.py. Past the limit the result is linear in x until it is clamped. */
    static const real p[] = {1, 1.340321549e-01f, 3.521939117e-03f, 2.104376779e-05f,
                             1.396208988e-08f};
    static const real q[] = {1, 4.673654007e-01f, 2.597722702e-02f, 3.328757584e-04f,
                             8.023898020e-07f};
    const real limit = 8.7f / slope, s = slope * slope;
    const real powers[] = {1, s, s * s, s * s * s, s * s * s * s};
    vec square = v_at_most(x * x, v_splat(limit * limit));
    vec above = v_splat(p[4] * powers[4] * slope * scale), below = v_splat(q[4] * powers[4]);
    UNROLLED for (int term = 3; term >= 0; term--) {
        above = v_fma(above, square, v_splat(p[term] * powers[term] * slope * scale));
        below = v_fma(below, square, v_splat(q[term] * powers[term]));
    }
    return v_clamp(x * above / below, -scale, scale);
#else
    vec power, rest = v_exp_parts(v_clamp(x * (2 * slope), -40, 40), &power);
    vec exp_minus_one = v_fma(power, rest, power - 1);
    return exp_minus_one * scale / (exp_minus_one + 2);
#endif
}

INLINE vec v_tanh(vec x) { return v_scaled_tanh(x, 1, 1); }
INLINE vec v_sigmoid(vec x) { return v_scaled_tanh(x, 0.5, 0.5) + (real)0.5; }

INLINE vec activate(const lf_activation *f, vec x) {
    vec sloped = x * (real)f->slope, y;
    if (f->curve == LF_TANH) y = v_tanh(sloped);
    else if (f->curve == LF_LINEAR) y = v_select(x < 0, sloped, x);
    else {
        sloped = v_clamp(sloped, -1e30, 1e30);
        y = sloped / (1 + v_abs(sloped));
    }
    return v_clamp(v_fma(y, v_splat(f->scale), v_splat(f->offset)), f->low, f->high);
}

/* The derivative of an activation, from its result. */
INLINE vec derivative(const lf_activation *f, vec y) {
    vec curve = (y - (real)f->offset) * (real)(1 / f->scale), rise;
    if (f->curve == LF_TANH) rise = (1 - curve * curve) * (real)f->slope;
    else if (f->curve == LF_LINEAR) rise = v_select(curve > 0, v_splat(1), v_splat(f->slope));
    else rise = (1 - v_abs(curve)) * (1 - v_abs(curve)) * (real)f->slope;
    return v_keep(~((y <= (real)f->low) | (y >= (real)f->high)), rise * (real)f->scale);
}

#endif
