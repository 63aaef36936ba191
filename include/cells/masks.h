/* What a cell sees of its previous state.  Operands: state, mask, result. */
#ifndef LF_MASKS_H
#define LF_MASKS_H

#include "equation.h"

/* Recurrent dropout: the mask is a row of factors. */
static void mask_forward(const lf_op *restrict op, const lf_block *block) {
    const lf_rows state = VALUE(0), mask = VALUE(1), result = VALUE(2);
    EACH_VECTOR(r, v) AT(result, r, v) = AT(state, r, v) * AT(mask, r, v);
}

static void mask_backward(const lf_op *restrict op, const lf_block *block) {
    const lf_rows mask = VALUE(1), d_state = GRADIENT(0), d_result = GRADIENT(2);
    EACH_VECTOR(r, v) AT(d_state, r, v) += AT(d_result, r, v) * AT(mask, r, v);
}

/* Here the mask is one flag: 0 passes the state, 1 stops its gradient, and 2 also zeroes it for a
 * new episode. It selects, since a product would let NaN through. */
static void reset_forward(const lf_op *restrict op, const lf_block *block) {
    const lf_rows state = VALUE(0), flag = VALUE(1), result = VALUE(2);
    EACH_VECTOR(r, v) AT(result, r, v) = v_keep(v_splat(AT(flag, r, 0)[0]) < 2, AT(state, r, v));
}

static void reset_backward(const lf_op *restrict op, const lf_block *block) {
    const lf_rows flag = VALUE(1), d_state = GRADIENT(0), d_result = GRADIENT(2);
    EACH_VECTOR(r, v)
        AT(d_state, r, v) += v_keep(v_splat(AT(flag, r, 0)[0]) == 0, AT(d_result, r, v));
}

/* Zoneout: a unit stays as it was where the noise is 0. Without noise, it is the expectation of that
 * at the rate `limit`.  Operands: state, its update, result, noise. */
static void zoneout_forward(const lf_op *restrict op, const lf_block *block) {
    const lf_rows state = VALUE(0), update = VALUE(1), result = VALUE(2), noise = VALUE(3);
    const real rate = op->limit;
    EACH_VECTOR(r, v) {
        const vec before = AT(state, r, v), after = AT(update, r, v);
        AT(result, r, v) = noise.data ? v_select(AT(noise, r, v) == 0, before, after)
                                      : rate * before + (1 - rate) * after;
    }
}

static void zoneout_backward(const lf_op *restrict op, const lf_block *block) {
    const lf_rows noise = VALUE(3), d_state = GRADIENT(0), d_update = GRADIENT(1);
    const lf_rows d_result = GRADIENT(2);
    EACH_VECTOR(r, v) {
        const vec stays = noise.data ? v_keep(AT(noise, r, v) == 0, v_splat(1)) : v_splat(op->limit);
        AT(d_state, r, v) += AT(d_result, r, v) * stays;
        AT(d_update, r, v) += AT(d_result, r, v) * (1 - stays);
    }
}

#endif
