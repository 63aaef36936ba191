/* The GRU. With the reset after the product, `gates` holds r, z, n from the input and `recurrent`
 * holds the same from h₋. With the reset before it, `gates` holds the whole sums of r and z, n has
 * a field to itself, and there is no `recurrent`. */
#ifndef LF_GRU_H
#define LF_GRU_H

#include "equation.h"

enum { RESET, UPDATE, CANDIDATE };

/* r, z = σ(sums).  Operands: gates, recurrent. */
EQUATION(gru_gates_forward) {
    const lf_rows gates = VALUE(0), recurrent = VALUE(1);
    EACH_VECTOR(r, v) UNROLLED for (int which = RESET; which <= UPDATE; which++) {
        vec *gate = &AT(gates, r, v * op->gates + which);
        vec sum = recurrent.data ? *gate + AT(recurrent, r, v * 3 + which) : *gate;
        *gate = GATE(sum).saved;
    }
}

/* The later equations have left the gradients of r and z where those of their sums belong. */
EQUATION(gru_gates_backward) {
    const lf_rows gates = VALUE(0), d_gates = GRADIENT(0), d_recurrent = GRADIENT(1);
    EACH_VECTOR(r, v) UNROLLED for (int which = RESET; which <= UPDATE; which++) {
        activated gate = SAVED_GATE(AT(gates, r, v * op->gates + which));
        vec d = AT(d_gates, r, v * op->gates + which) *= gate.slope;
        if (d_recurrent.data) AT(d_recurrent, r, v * 3 + which) = d;
    }
}

/* r ⊙ h₋, for the reset before the product.  Operands: gates, h₋, result. */
EQUATION(gru_reset_forward) {
    const lf_rows gates = VALUE(0), h = VALUE(1), result = VALUE(2);
    EACH_VECTOR(r, v)
        AT(result, r, v) = GATED(SAVED_GATE(AT(gates, r, v * 2 + RESET)), AT(h, r, v));
}

EQUATION(gru_reset_backward) {
    const lf_rows gates = VALUE(0), h = VALUE(1);
    const lf_rows d_gates = GRADIENT(0), dh = GRADIENT(1), d_result = GRADIENT(2);
    EACH_VECTOR(r, v) {
        vec d = AT(d_result, r, v);
        AT(d_gates, r, v * 2 + RESET) = d * AT(h, r, v);
        AT(dh, r, v) += d * SAVED_GATE(AT(gates, r, v * 2 + RESET)).value;
    }
}

/* h = z ⊙ h₋ + (1 − z) ⊙ n. */
INLINE vec gru_blend(const int standard, activated z, activated n, vec h) {
    /* 1 − z is z times its odds, so the terms share a division. Odds times a tanh are finite. */
    return standard ? GATED(z, v_fma(z.saved, n.value, h)) : v_fma(z.complement, n.value, z.value * h);
}

/* n = tanh(its sum [+ r ⊙ gated]) and then h, where gated = Wₕh₋ + bₕ is kept for backward.
 * Operands: gates, h₋, h, then n alone, or gated, recurrent and bₕ. */
EQUATION(gru_output_forward) {
    const lf_rows gates = VALUE(0), h_before = VALUE(1), h_after = VALUE(2), extra = VALUE(3);
    const lf_rows recurrent = VALUE(4), bias = VALUE(5);
    EACH_VECTOR(r, v) {
        vec *gate = &AT(gates, r, v * op->gates);
        vec *candidate = recurrent.data ? gate + CANDIDATE : &AT(extra, r, v), sum = *candidate;
        if (recurrent.data) {
            vec gated = AT(recurrent, r, v * 3 + CANDIDATE);
            if (bias.data) gated += AT(bias, 0, v);
            AT(extra, r, v) = gated;
            sum += GATED(SAVED_GATE(gate[RESET]), gated);
        }
        activated n = ACTIVATION(sum), z = SAVED_GATE(gate[UPDATE]);
        *candidate = n.saved;
        AT(h_after, r, v) = gru_blend(standard, z, n, AT(h_before, r, v));
    }
}

EQUATION(gru_output_backward) {
    const lf_rows gates = VALUE(0), h_before = VALUE(1), extra = VALUE(3);
    const lf_rows d_gates = GRADIENT(0), dh_before = GRADIENT(1), dh_after = GRADIENT(2);
    const lf_rows d_extra = GRADIENT(3), d_recurrent = GRADIENT(4), d_bias = GRADIENT(5);
    EACH_VECTOR(r, v) {
        const vec *gate = &AT(gates, r, v * op->gates);
        vec *d_gate = &AT(d_gates, r, v * op->gates);
        activated n = SAVED_ACTIVATION(d_recurrent.data ? gate[CANDIDATE] : AT(extra, r, v));
        activated z = SAVED_GATE(gate[UPDATE]);
        vec dh = AT(dh_after, r, v), d_sum = dh * z.complement * n.slope;
        d_gate[UPDATE] = dh * (AT(h_before, r, v) - n.value);
        AT(dh_before, r, v) += dh * z.value;
        if (d_recurrent.data) {
            d_gate[CANDIDATE] = d_sum;
            d_gate[RESET] = d_sum * AT(extra, r, v);
            vec d_gated = d_sum * SAVED_GATE(gate[RESET]).value;
            AT(d_recurrent, r, v * 3 + CANDIDATE) = d_gated;
            if (d_bias.data) AT(d_bias, 0, v) += d_gated;
        } else {
            AT(d_extra, r, v) = d_sum;
        }
    }
}

#endif
