/* The elementary functions that cells do not need. Each keeps NaN. */
#ifndef LF_FUNCTIONS_H
#define LF_FUNCTIONS_H

#include "activations.h"

/* From here on, every float is a whole number. */
#define WHOLE_FROM ((real)(1LL << MANTISSA_BITS))

INLINE vec v_with_sign(vec size, vec sign) {
    return (vec)((ivec)size | ((ivec)sign & (ivec)v_splat(-0.0f)));
}

/* Halves go to the even neighbour. */
INLINE vec v_round(vec x) {
    const vec size = v_abs(x);
    return v_select(size < WHOLE_FROM, v_with_sign(size + WHOLE_FROM - WHOLE_FROM, x), x);
}

INLINE vec v_floor(vec x) {
    const vec nearest = v_round(x);
    return nearest - v_keep(nearest > x, v_splat(1));
}

/* The square reaches the largest numbers, where v_exp stops short. */
INLINE vec v_exp_to_infinity(vec x) {
    const vec root = v_exp(x * (real)0.5);
    return root * root;
}

INLINE vec v_expm1(vec x) {
    vec power, rest = v_exp_parts(v_clamp(x, -1, 1), &power);
    return v_select(v_abs(x) < 1, v_fma(power, rest, power - 1), v_exp_to_infinity(x) - 1);
}

/* The log of a positive normal x = 1 + u, as halvings · ln 2 + 2 · atanh(f / (2 + f)) with 1 + f
 * within √2 of 1. Either of x and u may be the other rounded. */
INLINE vec v_log_of(vec x, vec u) {
    uvec bits = (uvec)x;
    ivec halvings = (ivec)(bits - (uvec)v_splat(0.7071067811865476)) >> MANTISSA_BITS;
    vec f = v_select(halvings == 0, u, (vec)(bits - ((uvec)halvings << MANTISSA_BITS)) - 1);
    vec s = f / (2 + f), square = s * s, series = u * 0; /* A NaN comes through here. */
    UNROLLED for (int term = BY_DTYPE(9, 21); term > 0; term -= 2)
        series = v_fma(series, square, v_splat(2.0 / term));
    return v_fma(__builtin_convertvector(halvings, vec), v_splat(0.6931471805599453), s * series);
}
INLINE vec v_log1p(vec u) { return v_log_of(1 + u, u); }
INLINE vec v_log(vec x) { return v_log_of(x, x - 1); }

/* The exponent is never positive, so it cannot overflow. */
INLINE vec v_softplus(vec x) { return v_keep(x > 0, x) + v_log1p(v_exp(-v_abs(x))); }

/* v_log_of for any x. */
INLINE vec v_any_log_of(vec x, vec u) {
    const vec special = v_select(x == 0, v_splat(-INFINITY), v_select(x < 0, v_splat(NAN), x));
    return v_select((x > 0) & (x < (real)INFINITY), v_log_of(x, u), special);
}

INLINE vec v_power(vec x, vec y) {
    const vec half = y * (real)0.5, size = v_abs(x);
    vec result = v_exp_to_infinity(v_keep(size != 1, y * v_any_log_of(size, size - 1)));
    const ivec is_whole = v_round(y) == y, is_odd = is_whole & (v_round(half) != half);
    result = v_select(is_odd, v_with_sign(result, x), result);
    result = v_select((x < 0) & (size < (real)INFINITY) & ~is_whole, v_splat(NAN), result);
    return v_select((y == 0) | (x == 1), v_splat(1), result);
}

INLINE vec v_each(real (*function)(real), vec x) {
    for (int lane = 0; lane < LANES; lane++) x[lane] = function(x[lane]);
    return x;
}

/* height · erfc(u) / exp(−u²) for u = slope · x ≥ 0, to float32's digits: formula 7.1.26 of
 * Abramowitz and Stegun. The two factors fold into the constants. */
INLINE vec v_erfc_factor(const real height, const real slope, vec x) {
    static const real far[] = {0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429};
    const vec t = 1 / v_fma(x, v_splat(slope * 0.3275911), v_splat(1));
    vec series = v_splat(height * far[4]);
    UNROLLED for (int term = 3; term >= 0; term--)
        series = v_fma(series, t, v_splat(height * far[term]));
    return series * t;
}

INLINE vec v_erf(vec x) {
#if LF_BITS == 32
    /* Near 0, Taylor's series keeps the digits that 1 − erfc would lose. */
    static const real near[] = {1, -1. / 3, 1. / 10, -1. / 42, 1. / 216, -1. / 1320};
    const vec size = v_abs(x), square = x * x, tail = v_erfc_factor(1, 1, size) * v_exp(-square);
    vec series = v_zero();
    UNROLLED for (int term = 5; term >= 0; term--)
        series = v_fma(series, square, v_splat(near[term] * 1.1283791670955126));
    return v_select(size < (real)0.5, x * series, v_with_sign(1 - tail, x));
#else
    return v_each(erf, x);
#endif
}

#endif
