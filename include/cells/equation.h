/* What the cells' equations are written with.
 *
 * A backward function adds to the gradients of states and plain values, which start at zero, and
 * overwrites the gradients of gate sums. A gate's sum is replaced in place by its activation.
 */
#ifndef LF_EQUATION_H
#define LF_EQUATION_H

#include "../activations.h"

#define VALUE(operand) (block->values[op->operands[operand]])
#define GRADIENT(operand) (block->gradients[op->operands[operand]])

/* Vector `v` of row `r`. */
#define AT(rows, r, v) (((vec *)((rows).data + (r) * (rows).stride))[v])

#define EACH_VECTOR(r, v)                                                                        \
    for (ptrdiff_t r = 0, rows_ = block->rows, first_ = block->first, last_ = block->last;       \
         r < rows_; r++)                                                                         \
        for (ptrdiff_t v = first_; v < last_; v++)

#define GATE(x) (standard ? v_sigmoid(x) : activate(&op->gate, x))
#define GATE_DERIVATIVE(y) (standard ? (y) * (1 - (y)) : derivative(&op->gate, y))
#define ACTIVATION(x) (standard ? v_tanh(x) : activate(&op->activation, x))
#define ACTIVATION_DERIVATIVE(y) (standard ? 1 - (y) * (y) : derivative(&op->activation, y))

/* Defines a kernel whose body is compiled twice: for the standard activations and for any. */
#define EQUATION(name)                                                                           \
    INLINE void name##_body(const lf_op *restrict op, const lf_block *block, const int standard); \
    static void name(const lf_op *op, const lf_block *block) {                                   \
        if (op->standard) name##_body(op, block, 1);                                             \
        else name##_body(op, block, 0);                                                          \
    }                                                                                            \
    INLINE void name##_body(const lf_op *restrict op, const lf_block *block, const int standard)

#endif
