/* Softmax as a layer, or with variant 1 its logarithm. It reads whole rows and writes only the
 * block's units.  Operands: x, y. */
#ifndef LF_SOFTMAX_H
#define LF_SOFTMAX_H

#include "equation.h"

INLINE vec live_logits(const lf_op *op, lf_rows x, ptrdiff_t r, ptrdiff_t v) {
    return v_select(v_first_lanes(op->units - v * LANES), AT(x, r, v), v_splat(-INFINITY));
}

static void softmax_forward(const lf_op *restrict op, const lf_block *block) {
    const lf_rows x = VALUE(0), y = VALUE(1);
    for (ptrdiff_t r = 0; r < block->rows; r++) {
        vec lanes = v_splat(-INFINITY), total = v_zero();
        for (ptrdiff_t v = 0; v * LANES < op->units; v++)
            lanes = v_at_least(lanes, live_logits(op, x, r, v));
        real largest = lanes[0];
        for (int lane = 1; lane < LANES; lane++)
            largest = lanes[lane] > largest ? lanes[lane] : largest;
        for (ptrdiff_t v = 0; v * LANES < op->units; v++) {
            vec share = v_exp(live_logits(op, x, r, v) - largest);
            if (block->first <= v && v < block->last) AT(y, r, v) = share;
            total += share;
        }
        total = v_total(total);
        const real log_total = op->variant ? BY_DTYPE(logf, log)(total[0]) : 0;
        for (ptrdiff_t v = block->first; v < block->last; v++)
            AT(y, r, v) = op->variant ? AT(x, r, v) - largest - log_total : AT(y, r, v) / total;
    }
}

static void softmax_backward(const lf_op *restrict op, const lf_block *block) {
    const lf_rows y = VALUE(1), dx = GRADIENT(0), dy = GRADIENT(1);
    for (ptrdiff_t r = 0; r < block->rows; r++) {
        vec total = v_zero();
        for (ptrdiff_t v = 0; v * LANES < op->units; v++)
            total += op->variant ? AT(dy, r, v) : AT(dy, r, v) * AT(y, r, v);
        total = v_total(total);
        for (ptrdiff_t v = block->first; v < block->last; v++)
            AT(dx, r, v) = op->variant ? AT(dy, r, v) - v_exp(AT(y, r, v)) * total
                                       : AT(y, r, v) * (AT(dy, r, v) - total);
    }
}

#endif
