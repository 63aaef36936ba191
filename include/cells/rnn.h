/* The plain RNN, which is also an activation layer: h = tanh(sum).  Operands: sum, h. */
#ifndef LF_RNN_H
#define LF_RNN_H

#include "equation.h"

EQUATION(activation_forward) {
    const lf_rows sum = VALUE(0), h = VALUE(1);
    EACH_VECTOR(r, v) AT(h, r, v) = ACTIVATION(AT(sum, r, v));
}

EQUATION(activation_backward) {
    const lf_rows h = VALUE(1), d_sum = GRADIENT(0), dh = GRADIENT(1);
    EACH_VECTOR(r, v) AT(d_sum, r, v) = AT(dh, r, v) * ACTIVATION_DERIVATIVE(AT(h, r, v));
}

#endif
