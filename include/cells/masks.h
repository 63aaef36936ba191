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

#endif
