/* Routes move numbers between the units of a row: slices, joins, broadcasts, sums and maxima.
 * Forward reads whole rows of the source, and writes the block's units of the target. Backward goes
 * the other way.  Operands: source, target. */
#ifndef LF_ROUTES_H
#define LF_ROUTES_H

#include <math.h>

#include "equation.h"

INLINE real *unit_at(lf_rows rows, ptrdiff_t row, ptrdiff_t unit) {
    return (real *)(rows.data + row * rows.stride) + unit;
}

/* Adds what the run brings to the block's units. */
INLINE void add_run(lf_rows to, lf_rows from, lf_run run, const lf_block *block) {
    const ptrdiff_t first = run.target < block->first * LANES ? block->first * LANES : run.target;
    const ptrdiff_t end = run.target + (run.target_step ? run.count : 1);
    const ptrdiff_t count = smaller(end, block->last * LANES) - first;
    const ptrdiff_t source = run.source + (first - run.target) * run.source_step;
    for (ptrdiff_t r = 0; count > 0 && r < block->rows; r++) {
        real *y = unit_at(to, r, first);
        const real *x = unit_at(from, r, source);
        if (run.target_step) {
            for (ptrdiff_t k = 0; k < count; k += LANES) {
                vec term = run.source_step ? v_load_first(x + k, count - k) : v_splat(*x);
                v_store_first(y + k, v_load_first(y + k, count - k) + term, count - k);
            }
        } else {
            vec sum = v_zero();
            for (ptrdiff_t k = 0; k < run.count; k += LANES) sum += v_load_first(x + k, run.count - k);
            *y += v_total(sum)[0];
        }
    }
}

/* Each unit gets the sum of what the runs bring it, which is zero if none does. */
static void route_forward(const lf_op *restrict op, const lf_block *block) {
    const lf_rows source = VALUE(0), target = VALUE(1);
    EACH_VECTOR(r, v) AT(target, r, v) = v_zero();
    for (const lf_run *run = op->runs; run < op->runs + op->run_count; run++)
        add_run(target, source, *run, block);
}

static void route_backward(const lf_op *restrict op, const lf_block *block) {
    for (const lf_run *run = op->runs; run < op->runs + op->run_count; run++) {
        lf_run back = {run->target, run->source, run->count, run->target_step, run->source_step};
        add_run(GRADIENT(0), GRADIENT(1), back, block);
    }
}

/* Each unit gets the maximum of what the runs bring it. NaN wins. */
static void largest_forward(const lf_op *restrict op, const lf_block *block) {
    const lf_rows source = VALUE(0), target = VALUE(1);
    EACH_VECTOR(r, v) AT(target, r, v) = v_splat(-INFINITY);
    for (const lf_run *run = op->runs; run < op->runs + op->run_count; run++)
        for (ptrdiff_t r = 0; r < block->rows; r++)
            for (ptrdiff_t k = 0; k < run->count; k++) {
                const ptrdiff_t unit = run->target + k * run->target_step;
                if (unit < block->first * LANES || unit >= block->last * LANES) continue;
                const real x = *unit_at(source, r, run->source + k * run->source_step);
                real *y = unit_at(target, r, unit);
                if (x > *y || x != x) *y = x;
            }
}

/* It passes no gradient. Maps that compare with the maximum find the term that gets it. */
static void largest_backward(const lf_op *restrict op, const lf_block *block) { (void)op, (void)block; }

#endif
