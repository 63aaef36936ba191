/* exp, tanh and the activations made from them. NaN stays NaN throughout. */
#ifndef LF_ACTIVATIONS_H
#define LF_ACTIVATIONS_H

#include "kernels.h"
#include "simd.h"

#define MANTISSA_BITS BY_DTYPE(23, 52)
#define EXPONENT_BIAS BY_DTYPE(127, 1023)

/* exp(sign · x) = power · exp(sign · result), with a result within ½ ln 2 of 0 and a power of two.
 * The sign folds into the constants. Unless `precise`, the result may be off by 3e-9 · x. */
INLINE vec v_reduce(const real sign, vec x, vec *power, const int precise) {
    /* Adding this leaves round(sign · x / ln 2) + bias in the lowest bits. */
    const real shifter = (real)(3LL << (MANTISSA_BITS - 1)) + EXPONENT_BIAS;
    const real ln2_high = sign * 0.693359375, ln2_low = sign * -2.1219444005469058e-4;
    vec shifted = v_fma(x, v_splat(sign * 1.4426950408889634), v_splat(shifter));
    vec halvings = shifted - shifter;
    *power = (vec)((uvec)shifted << MANTISSA_BITS);
    if (HAS_FMA && !precise) return v_fma(halvings, v_splat(sign * -0.6931471805599453), x);
    return v_fma(halvings, v_splat(-ln2_low), v_fma(halvings, v_splat(-ln2_high), x));
}

/* exp(x) = power · (1 + result), for an x whose exp is a normal number. */
INLINE vec v_exp_parts(vec x, vec *power) {
    vec r = v_reduce(1, x, power, 1);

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

/* power · (1 + rest). Rounded on its own, power · rest would be flushed before the whole is. */
INLINE vec v_join(vec power, vec rest) {
    return HAS_FMA ? v_fma(power, rest, power) : power * (1 + rest);
}

/* Gives 0 where exp would be denormal, and saturates a little below the largest number. */
INLINE vec v_exp(vec x) {
    const real limit = BY_DTYPE(87.3365, 708.396);
    vec power, rest = v_exp_parts(v_clamp(x, -limit, limit), &power);
    return v_keep(~(x < -limit), v_join(power, rest));
}

/* A polynomial in Estrin's form, whose chain of dependent steps is shorter than Horner's. */
INLINE vec v_quartic(const real c[5], vec x, vec square) {
    vec low = v_fma(v_splat(c[1]), x, v_splat(c[0])), high = v_fma(v_splat(c[3]), x, v_splat(c[2]));
    return v_fma(v_fma(v_splat(c[4]), square, high), square, low);
}

/* tanh(x) / divisor, in one division. The tanh reaches ±1 exactly, and never passes it. */
INLINE vec v_tanh_over(vec x, vec divisor) {
#if LF_BITS == 32
    /* From tools/fit_activations.py. Past the limit the result is linear in x until it is clamped. */
    static const real p[] = {1, 1.340321549e-01f, 3.521939117e-03f, 2.104376779e-05f,
                             1.396208988e-08f};
    static const real q[] = {1, 4.673654007e-01f, 2.597722702e-02f, 3.328757584e-04f,
                             8.023898020e-07f};
    const real limit = 8.7f;
    vec square = v_at_most(x * x, v_splat(limit * limit)), fourth = square * square;
    vec above = x * v_quartic(p, square, fourth), below = v_quartic(q, square, fourth);
    return v_at_most(v_at_least(above, -below), below) / (below * divisor);
#else
    vec power, rest = v_exp_parts(v_clamp(x * 2, -40, 40), &power);
    vec exp_minus_one = v_fma(power, rest, power - 1);
    return exp_minus_one / ((exp_minus_one + 2) * divisor);
#endif
}
INLINE vec v_tanh(vec x) { return v_tanh_over(x, v_splat(1)); }

/* exp(−x), the odds against a sigmoid. It is 0 where it would be denormal, and saturates where the
 * sigmoid is, which is then flushed to 0. Its series is shorter than v_exp's, and it never rises. */
INLINE vec v_odds_against(vec x) {
    const real limit = BY_DTYPE(88, 709);
    vec power;
    x = v_clamp(x, -limit, limit);
#if LF_BITS == 32
    /* exp(−r) ≈ 1 − r + r² · p(r), from tools/fit_activations.py. */
    static const real p[] = {4.999923179e-01f, -1.666711447e-01f, 4.189011374e-02f, -8.312525021e-03f};
    vec r = v_reduce(-1, x, &power, 0), square = r * r;
    vec low = v_fma(v_splat(p[1]), r, v_splat(p[0])), high = v_fma(v_splat(p[3]), r, v_splat(p[2]));
    vec rest = v_fma(v_fma(high, square, low), square, -r);
#else
    vec rest = v_exp_parts(-x, &power);
#endif
    return v_join(power, rest);
}

/* An activation at one point: its value, 1 − value and slope. Backward gets all three back from
 * `saved`. The compiler drops whichever a kernel does not read. */
typedef struct {
    vec value, complement, slope, saved;
} activated;

/* A sigmoid near 1 has lost the digits of its complement and its slope, so it saves its odds. */
INLINE activated sigmoid_from(vec odds) {
    vec total = 1 + odds, value = 1 / total;
    return (activated){value, odds / total, odds * value * value, odds};
}
INLINE activated sigmoid_of(vec x) { return sigmoid_from(v_odds_against(x)); }
INLINE vec v_sigmoid(vec x) { return sigmoid_of(x).value; }

/* The other curves save their value. */
INLINE activated tanh_from(vec y) { return (activated){y, 1 - y, 1 - y * y, y}; }

INLINE activated activated_from(const lf_activation *f, vec saved) {
    if (f->curve == LF_SIGMOID) {
        activated y = sigmoid_from(saved);
        /* The product is the complement, without its division. */
        ivec clamped = (y.value <= (real)f->low) | (saved * y.value <= (real)f->low);
        return (activated){v_clamp(y.value, f->low, f->high), v_clamp(y.complement, f->low, f->high),
                           v_keep(~clamped, y.slope), saved};
    }
    vec y = saved, curve = (y - (real)f->offset) * (real)(1 / f->scale), rise;
    if (f->curve == LF_TANH) rise = (1 - curve * curve) * (real)f->slope;
    else if (f->curve == LF_LINEAR) rise = v_select(curve > 0, v_splat(1), v_splat(f->slope));
    else rise = (1 - v_abs(curve)) * (1 - v_abs(curve)) * (real)f->slope;
    ivec clamped = (y <= (real)f->low) | (y >= (real)f->high);
    return (activated){y, 1 - y, v_keep(~clamped, rise * (real)f->scale), y};
}

INLINE activated activate(const lf_activation *f, vec x) {
    if (f->curve == LF_SIGMOID) return activated_from(f, v_odds_against(x));
    vec sloped = x * (real)f->slope, y;
    if (f->curve == LF_TANH) y = v_tanh(sloped);
    else if (f->curve == LF_LINEAR) y = v_select(x < 0, sloped, x);
    else {
        sloped = v_clamp(sloped, -1e30, 1e30);
        y = sloped / (1 + v_abs(sloped));
    }
    y = v_fma(y, v_splat(f->scale), v_splat(f->offset));
    return activated_from(f, v_clamp(y, f->low, f->high));
}

#endif
