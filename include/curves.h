/* An activation as a layer, on rows that need be neither aligned nor padded. Training keeps
 * each slope, so backward is one multiplication. */
#ifndef LF_CURVES_H
#define LF_CURVES_H

#include "functions.h"
#include "rows.h"

typedef struct {
    vec value, slope;
} curve_point;

/* x · share(x), where `rise` is the slope of that share. */
INLINE curve_point weighted(vec x, vec share, vec rise) {
    return (curve_point){x * share, v_fma(x, rise, share)};
}

INLINE curve_point gelu_at(vec x) {
    const real root_half = 0.7071067811865476;
    const vec bell = v_odds_against(x * x * (real)0.5), rise = bell * (real)0.3989422804014327;
#if LF_BITS == 32
    /* gelu(x) = max(x, 0) − |x| · Φ(−|x|). The clamp keeps an infinite x from giving ∞ · 0. */
    const vec size = v_at_most(v_abs(x), v_splat(100));
    const vec tail = v_erfc_factor(0.5f, root_half, size) * bell;
    /* Only the slope needs to tell the two sides apart. */
    return (curve_point){v_fma(-size, tail, v_at_least(x, v_zero())),
                         v_fma(x, rise, v_select(x < 0, tail, 1 - tail))};
#else
    return weighted(x, (1 + v_erf(x * root_half)) / 2, rise);
#endif
}

/* Unscaled and unclamped, which leaves half the arithmetic. */
#define PLAIN_TANH (-1)

INLINE int curve_of(const lf_activation *f) {
    const int is_plain = f->slope == 1 && f->scale == 1 && f->offset == 0 && f->low <= -1 && f->high >= 1;
    return f->curve == LF_TANH && is_plain ? PLAIN_TANH : f->curve;
}

INLINE curve_point curve_at(const int curve, const lf_activation *f, vec x) {
    if (curve == PLAIN_TANH) {
        const activated y = tanh_from(v_tanh(x));
        return (curve_point){y.value, y.slope};
    }
    if (curve == LF_GELU) return gelu_at(x);
    if (curve == LF_SOFTPLUS) return (curve_point){v_softplus(x), v_sigmoid(x)};
    if (curve == LF_SILU) {
        const activated gate = sigmoid_of(x);
        return weighted(x, gate.value, gate.slope);
    }
    if (curve == LF_GELU_TANH) {
        /* (1 + tanh u) / 2 is the sigmoid of 2u. */
        const real linear = 1.5957691216057308, cubic = 0.044715 * 1.5957691216057308;
        const vec square = v_at_most(x * x, v_splat(1e4));
        const activated gate = sigmoid_of(x * v_fma(square, v_splat(cubic), v_splat(linear)));
        return weighted(x, gate.value, gate.slope * (3 * cubic * square + linear));
    }
    if (curve == LF_ELU) {
        const real scale = f->scale, below = f->scale * f->slope;
        vec power, rest = v_exp_parts(v_clamp(x, BY_DTYPE(-87, -708), 0), &power);
        return (curve_point){v_select(x > 0, x * scale, v_fma(power, rest, power - 1) * below),
                             v_select(x > 0, v_splat(scale), v_join(power, rest) * below)};
    }
    lf_activation own = *f;
    own.curve = curve;
    const activated y = activate(&own, x);
    return (curve_point){y.value, y.slope};
}

INLINE void follow_curve(const int curve, const int keeps_slopes, const lf_activation f, lf_rows out,
                         lf_rows slopes, lf_rows x, ptrdiff_t rows, ptrdiff_t width) {
    for (ptrdiff_t r = 0; r < rows; r++)
        for (ptrdiff_t k = 0; k < width; k += LANES) {
            const curve_point y = curve_at(curve, &f, load_at(x, r, k, width - k));
            store_at(out, r, k, width - k, y.value);
            if (keeps_slopes) store_at(slopes, r, k, width - k, y.slope);
        }
}

/* Then they can be taken as one long row. */
INLINE int have_no_gaps(lf_rows a, lf_rows b, lf_rows c, ptrdiff_t width) {
    const ptrdiff_t size = width * sizeof(real);
    return a.stride == size && b.stride == size && c.stride == size;
}

static void apply_slopes(lf_rows dx, lf_rows slopes, lf_rows dy, ptrdiff_t rows, ptrdiff_t width) {
    if (have_no_gaps(dx, slopes, dy, width)) width *= rows, rows = 1;
    for (ptrdiff_t r = 0; r < rows; r++)
        for (ptrdiff_t k = 0; k < width; k += LANES)
            store_at(dx, r, k, width - k,
                     load_at(slopes, r, k, width - k) * load_at(dy, r, k, width - k));
}

/* Also writes the slopes, unless they are `out` itself. */
static void apply_curve(const lf_activation *f, lf_rows out, lf_rows slopes, lf_rows x,
                        ptrdiff_t rows, ptrdiff_t width) {
    if (have_no_gaps(out, slopes, x, width)) width *= rows, rows = 1;
#define FOLLOW(own)                                                                         \
    if (curve_of(f) == own) {                                                               \
        if (slopes.data != out.data) follow_curve(own, 1, *f, out, slopes, x, rows, width); \
        else follow_curve(own, 0, *f, out, slopes, x, rows, width);                         \
    }
    FOLLOW(LF_TANH) FOLLOW(LF_LINEAR) FOLLOW(LF_SOFTSIGN) FOLLOW(LF_SIGMOID) FOLLOW(LF_ELU)
    FOLLOW(LF_GELU) FOLLOW(LF_GELU_TANH) FOLLOW(LF_SILU) FOLLOW(LF_SOFTPLUS) FOLLOW(PLAIN_TANH)
}

#endif
