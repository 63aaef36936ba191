/* Layer norm over all the gates of a row: out [+]= gain ⊙ (x − mean) / deviation [+ bias].
 * It reads whole rows and writes only the block's units.  Operands: x, out, gain, bias. */
#ifndef LF_LAYER_NORM_H
#define LF_LAYER_NORM_H

#include "equation.h"

/* Bits of the variant. */
enum { ADDS_TO_OUT = 1, ADDS_TO_GRADIENT = 2 };

#define NORM_EPSILON 1e-5
/* A row's statistics are one long chain, so several rows go through it side by side. */
#define NORM_ROWS 4

/* For each row, in every lane. With u the gradient of the normalised x: mean(u), mean(u ⊙ x̂). */
typedef struct {
    vec mean[NORM_ROWS], scale[NORM_ROWS], u_mean[NORM_ROWS], u_slope[NORM_ROWS];
} row_statistics;

INLINE row_statistics measure_rows(const lf_op *restrict op, const lf_block *block, ptrdiff_t row,
                                   const int count, const int backward) {
    const lf_rows x = VALUE(0), gain = VALUE(2), d_out = backward ? GRADIENT(1) : x;
    const ptrdiff_t whole = op->units / LANES * op->gates;
    const ptrdiff_t padded = op->units % LANES ? whole + op->gates : whole;
    const ivec live = v_first_lanes(op->units % LANES);
    const real share = (real)1 / (op->units * op->gates);
    row_statistics s;
    UNROLLED for (int r = 0; r < count; r++)
        s.mean[r] = s.scale[r] = s.u_mean[r] = s.u_slope[r] = v_zero();

    for (ptrdiff_t v = 0; v < padded; v++)
        UNROLLED for (int r = 0; r < count; r++)
            s.mean[r] += v < whole ? AT(x, row + r, v) : v_keep(live, AT(x, row + r, v));
    UNROLLED for (int r = 0; r < count; r++) s.mean[r] = v_total(s.mean[r]) * share;

    for (ptrdiff_t v = 0; v < padded; v++)
        UNROLLED for (int r = 0; r < count; r++) {
            vec centred = AT(x, row + r, v) - s.mean[r];
            if (v >= whole) centred = v_keep(live, centred);
            s.scale[r] = v_fma(centred, centred, s.scale[r]);
            if (backward) {
                vec u = AT(d_out, row + r, v) * AT(gain, 0, v);
                s.u_mean[r] += u;
                s.u_slope[r] = v_fma(u, centred, s.u_slope[r]);
            }
        }
    UNROLLED for (int r = 0; r < count; r++) {
        s.scale[r] = v_splat(1 / BY_DTYPE(sqrtf, sqrt)(v_total(s.scale[r])[0] * share +
                                                      (real)NORM_EPSILON));
        if (backward) {
            s.u_mean[r] = v_total(s.u_mean[r]) * share;
            s.u_slope[r] = v_total(s.u_slope[r]) * share * s.scale[r];
        }
    }
    return s;
}

INLINE void normalise_rows(const lf_op *restrict op, const lf_block *block, ptrdiff_t row,
                           const int count) {
    const lf_rows x = VALUE(0), out = VALUE(1), gain = VALUE(2), bias = VALUE(3);
    const row_statistics s = measure_rows(op, block, row, count, 0);
    for (ptrdiff_t v = block->first * op->gates, last = block->last * op->gates; v < last; v++) {
        const vec factor = AT(gain, 0, v), shift = bias.data ? AT(bias, 0, v) : v_zero();
        UNROLLED for (int r = 0; r < count; r++) {
            vec y = v_fma((AT(x, row + r, v) - s.mean[r]) * s.scale[r], factor, shift);
            AT(out, row + r, v) = op->variant & ADDS_TO_OUT ? AT(out, row + r, v) + y : y;
        }
    }
}

INLINE void normalise_rows_backward(const lf_op *restrict op, const lf_block *block, ptrdiff_t row,
                                    const int count) {
    const lf_rows x = VALUE(0), gain = VALUE(2);
    const lf_rows dx = GRADIENT(0), d_out = GRADIENT(1), d_gain = GRADIENT(2), d_bias = GRADIENT(3);
    const row_statistics s = measure_rows(op, block, row, count, 1);
    for (ptrdiff_t v = block->first * op->gates, last = block->last * op->gates; v < last; v++) {
        vec factor = AT(gain, 0, v), gain_sum = v_zero(), bias_sum = v_zero();
        UNROLLED for (int r = 0; r < count; r++) {
            vec normal = (AT(x, row + r, v) - s.mean[r]) * s.scale[r], d = AT(d_out, row + r, v);
            gain_sum = v_fma(d, normal, gain_sum);
            bias_sum += d;
            d = (d * factor - v_fma(normal, s.u_slope[r], s.u_mean[r])) * s.scale[r];
            AT(dx, row + r, v) = op->variant & ADDS_TO_GRADIENT ? AT(dx, row + r, v) + d : d;
        }
        AT(d_gain, 0, v) += gain_sum;
        if (d_bias.data) AT(d_bias, 0, v) += bias_sum;
    }
}

static void layer_norm_forward(const lf_op *restrict op, const lf_block *block) {
    ptrdiff_t row = 0;
    for (; row + NORM_ROWS <= block->rows; row += NORM_ROWS)
        normalise_rows(op, block, row, NORM_ROWS);
    for (; row < block->rows; row++) normalise_rows(op, block, row, 1);
}

static void layer_norm_backward(const lf_op *restrict op, const lf_block *block) {
    ptrdiff_t row = 0;
    for (; row + NORM_ROWS <= block->rows; row += NORM_ROWS)
        normalise_rows_backward(op, block, row, NORM_ROWS);
    for (; row < block->rows; row++) normalise_rows_backward(op, block, row, 1);
}

#endif
