/* What the cells' equations are written with.
 *
 * A backward function adds to the gradients of states and plain values, which start at zero, and
 * overwrites the gradients of gate sums. A gate's sum is replaced in place by what its activation
 * saves, so every equation that reads a gate must be given that gate's curve.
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

/* Each gives an `activated`: from a sum, or from what forward saved of it. */
#define GATE(x) (standard ? sigmoid_of(x) : activate(&op->gate, x))
#define SAVED_GATE(saved) (standard ? sigmoid_from(saved) : activated_from(&op->gate, saved))
#define ACTIVATION(x) (standard ? tanh_from(v_tanh(x)) : activate(&op->activation, x))
#define SAVED_ACTIVATION(saved) (standard ? tanh_from(saved) : activated_from(&op->activation, saved))

/* gate ⊙ x. A sigmoid is 1 / (1 + its odds), and dividing x by that saves a multiplication. */
#define GATED(gate, x) (standard ? (x) / (1 + (gate).saved) : (gate).value * (x))
/* gate ⊙ activation(x). The tanh is a fraction too, so the two share a division. */
#define GATED_ACTIVATION(gate, x) \
    (standard ? v_tanh_over(x, 1 + (gate).saved) : (gate).value * ACTIVATION(x).value)

/* Defines a kernel whose body is compiled twice: for the standard activations and for any. */
#define EQUATION(name)                                                                           \
    INLINE void name##_body(const lf_op *restrict op, const lf_block *block, const int standard); \
    static void name(const lf_op *op, const lf_block *block) {                                   \
        if (op->standard) name##_body(op, block, 1);                                             \
        else name##_body(op, block, 0);                                                          \
    }                                                                                            \
    INLINE void name##_body(const lf_op *restrict op, const lf_block *block, const int standard)

#endif
