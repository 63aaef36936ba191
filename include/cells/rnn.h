/* The plain RNN, which is also an activation layer: h = tanh(sum).  Operands: sum, h. */
#ifndef LF_RNN_H
#define LF_RNN_H

#include "equation.h"

/* Other curves save their value, which is h. */
#define SAVES_IN_SUM (!standard && op->activation.curve == LF_SIGMOID)

EQUATION(activation_forward) {
    const lf_rows sum = VALUE(0), h = VALUE(1);
    EACH_VECTOR(r, v) {
        activated y = ACTIVATION(AT(sum, r, v));
        if (SAVES_IN_SUM) AT(sum, r, v) = y.saved;
        AT(h, r, v) = y.value;
    }
}

EQUATION(activation_backward) {
    const lf_rows saved = VALUE(SAVES_IN_SUM ? 0 : 1), d_sum = GRADIENT(0), dh = GRADIENT(1);
    EACH_VECTOR(r, v) AT(d_sum, r, v) = AT(dh, r, v) * SAVED_ACTIVATION(AT(saved, r, v)).slope;
}

#endif
