/* The LSTM, in two halves, so that peepholes and layer norm fit between them. Gates are i, f, g, o
 * or i, g, o. Forward takes the sigmoids in loops of their own, whose constants fit the registers. */
#ifndef LF_LSTM_H
#define LF_LSTM_H

#include "equation.h"

/* The variants of a three-gate cell. */
enum { FORGET_NOTHING, FORGET_COUPLED };

/* c = f ⊙ c₋ + i ⊙ g, for one vector of units with `count` gates. The gates before g already hold
 * what their activations save. */
INLINE vec lstm_cell(const lf_op *op, const int standard, ptrdiff_t count, vec *gate, vec c,
                     int has_tape) {
    const vec g_sum = gate[count - 2];
    activated i = SAVED_GATE(gate[0]);
    if (count == 4) c = GATED(SAVED_GATE(gate[1]), c);
    else if (op->variant == FORGET_COUPLED) c *= i.complement;
    c += GATED_ACTIVATION(i, g_sum);
    if (has_tape) gate[count - 2] = ACTIVATION(g_sum).saved;
    return standard ? c : v_clamp(c, -op->limit, op->limit);
}

/* Operands: gates, c₋, c. */
EQUATION(lstm_cell_forward) {
    const lf_rows gates = VALUE(0), c_before = VALUE(1), c_after = VALUE(2);
    const ptrdiff_t count = op->gates, has_tape = block->has_tape;
    EACH_VECTOR(r, v) {
        vec *gate = &AT(gates, r, v * count);
        gate[0] = GATE(gate[0]).saved;
        if (count == 4) gate[1] = GATE(gate[1]).saved;
    }
    EACH_VECTOR(r, v) {
        vec *gate = &AT(gates, r, v * count);
        AT(c_after, r, v) = lstm_cell(op, standard, count, gate, AT(c_before, r, v), has_tape);
    }
}

EQUATION(lstm_cell_backward) {
    const lf_rows gates = VALUE(0), c_before = VALUE(1), c_after = VALUE(2);
    const lf_rows d_gates = GRADIENT(0), dc_before = GRADIENT(1), dc_after = GRADIENT(2);
    const ptrdiff_t count = op->gates;
    EACH_VECTOR(r, v) {
        const vec *gate = &AT(gates, r, v * count);
        vec *d_gate = &AT(d_gates, r, v * count);
        activated i = SAVED_GATE(gate[0]), g = SAVED_ACTIVATION(gate[count - 2]);
        vec f = v_splat(1), dc = AT(dc_after, r, v);
        if (!standard) dc = v_keep(~(v_abs(AT(c_after, r, v)) >= (real)op->limit), dc);
        vec di = dc * g.value, df = dc * AT(c_before, r, v);
        if (count == 4) {
            activated forget = SAVED_GATE(gate[1]);
            f = forget.value;
            d_gate[1] = df * forget.slope;
        } else if (op->variant == FORGET_COUPLED) {
            f = i.complement;
            di -= df;
        }
        d_gate[0] = di * i.slope;
        d_gate[count - 2] = dc * i.value * g.slope;
        AT(dc_before, r, v) += dc * f;
    }
}

/* h = o ⊙ tanh(c).  Operands: gates, c, h. */
EQUATION(lstm_output_forward) {
    const lf_rows gates = VALUE(0), c = VALUE(1), h = VALUE(2);
    const ptrdiff_t count = op->gates;
    EACH_VECTOR(r, v) {
        vec *gate = &AT(gates, r, v * count + count - 1);
        *gate = GATE(*gate).saved;
    }
    EACH_VECTOR(r, v) {
        activated o = SAVED_GATE(AT(gates, r, v * count + count - 1));
        AT(h, r, v) = GATED_ACTIVATION(o, AT(c, r, v));
    }
}

EQUATION(lstm_output_backward) {
    const lf_rows gates = VALUE(0), c = VALUE(1);
    const lf_rows d_gates = GRADIENT(0), dc = GRADIENT(1), dh = GRADIENT(2);
    const ptrdiff_t count = op->gates;
    EACH_VECTOR(r, v) {
        activated o = SAVED_GATE(AT(gates, r, v * count + count - 1));
        activated squashed = ACTIVATION(AT(c, r, v));
        vec d = AT(dh, r, v);
        AT(d_gates, r, v * count + count - 1) = d * o.slope * squashed.value;
        AT(dc, r, v) += d * o.value * squashed.slope;
    }
}

/* Gate number `variant` gets p ⊙ c, or c alone where a product has already applied a full
 * peephole.  Operands: gates, c, p. */
static void peephole_forward(const lf_op *restrict op, const lf_block *block) {
    const lf_rows gates = VALUE(0), c = VALUE(1), p = VALUE(2);
    EACH_VECTOR(r, v) {
        vec *gate = &AT(gates, r, v * op->gates + op->variant);
        *gate = p.data ? v_fma(AT(p, 0, v), AT(c, r, v), *gate) : *gate + AT(c, r, v);
    }
}

static void peephole_backward(const lf_op *restrict op, const lf_block *block) {
    const lf_rows c = VALUE(1), p = VALUE(2);
    const lf_rows d_gates = GRADIENT(0), dc = GRADIENT(1), dp = GRADIENT(2);
    for (ptrdiff_t v = block->first, rows = block->rows; v < block->last; v++) {
        vec weight = p.data ? AT(p, 0, v) : v_splat(1), sum = v_zero();
        for (ptrdiff_t r = 0; r < rows; r++) {
            vec d = AT(d_gates, r, v * op->gates + op->variant);
            AT(dc, r, v) = v_fma(d, weight, AT(dc, r, v));
            if (p.data) sum = v_fma(d, AT(c, r, v), sum);
        }
        if (p.data) AT(dp, 0, v) += sum;
    }
}

#endif
