/* Whole steps of a small, plain LSTM or GRU: the product of h₋ and the equations in one loop.
 *
 * A small cell's step is a chain of dependent instructions, and here its gate sums never leave the
 * registers. The block's rows are taken strictly in order, so they may be those of many steps.
 * Each sum has the order that product.h gives it, so the results are the same to the bit.
 */
#ifndef LF_FUSED_H
#define LF_FUSED_H

#include "../packing.h"
#include "../product.h"
#include "gru.h"
#include "lstm.h"

/* The vectors of units that are summed together: enough to hide a multiply-add's latency. */
#define FUSED_VECTORS 3

/* One row of each field. A GRU's `c_after` is its gated product, and its `c_before` the bias. */
typedef struct {
    vec *gates, *h_after, *c_after;
    const vec *h_before, *c_before;
} fused_row;

INLINE void finish_lstm(const fused_row *row, ptrdiff_t v, const vec *sums, int has_tape) {
    const int standard = 1;
    const lf_op *op = NULL;
    activated o = GATE(sums[3]);
    vec gate[] = {GATE(sums[0]).saved, GATE(sums[1]).saved, sums[2], o.saved};
    vec c = row->c_after[v] = lstm_cell(op, standard, 4, gate, row->c_before[v], has_tape);
    row->h_after[v] = GATED_ACTIVATION(o, c);
    if (has_tape) UNROLLED for (int k = 0; k < 4; k++) row->gates[4 * v + k] = gate[k];
}

INLINE void finish_gru(const fused_row *row, ptrdiff_t v, const vec *sums, int has_tape) {
    const int standard = 1;
    const lf_op *op = NULL;
    vec *gate = row->gates + 3 * v, gated = sums[CANDIDATE];
    if (row->c_before) gated += row->c_before[v];
    activated r = GATE(gate[RESET] + sums[RESET]), z = GATE(gate[UPDATE] + sums[UPDATE]);
    activated n = ACTIVATION(gate[CANDIDATE] + GATED(r, gated));
    row->h_after[v] = gru_blend(standard, z, n, row->h_before[v]);
    if (has_tape) gate[RESET] = r.saved, gate[UPDATE] = z.saved, gate[CANDIDATE] = n.saved;
    if (has_tape) row->c_after[v] = gated;
}

/* The units from vector `first` on whose gates fill `strips`. An LSTM has 4 gates and a GRU 3. */
INLINE void step_units(const int gates, const int strips, const fused_row *row, ptrdiff_t first,
                       lf_strips weights, ptrdiff_t units, int has_tape) {
    const char *right = weights.data + first * gates * weights.strip_stride;
    vec sums[FUSED_VECTORS * LF_MAX_GATES];
    UNROLLED for (int s = 0; s < strips; s++)
        sums[s] = gates == 4 ? row->gates[first * gates + s] : v_zero();
    const real *h = (const real *)row->h_before, *end = h + units;
    do {
        const vec unit = v_splat(*h);
        UNROLLED for (int s = 0; s < strips; s++)
            sums[s] = v_fma(unit, v_load(right + s * weights.strip_stride), sums[s]);
        right += VECTOR_BYTES;
    } while (++h < end);

    const int whole = strips / gates * gates;
    if (whole < strips) {
        vec tight[LF_MAX_GATES];
        UNROLLED for (int s = 0; s < gates; s++) tight[s] = whole + s < strips ? sums[whole + s] : v_zero();
        UNROLLED for (int s = 0; s < gates; s++) sums[whole + s] = loose_gate(tight, s, units % LANES);
    }
    UNROLLED for (int v = 0; v * gates < strips; v++)
        (gates == 4 ? finish_lstm : finish_gru)(row, first + v, sums + v * gates, has_tape);
}

/* The fields are those of a fused_row, in its order. */
INLINE void run_fused(const int gates, const lf_rows fields[5], ptrdiff_t units, lf_strips weights,
                      const lf_block *block) {
    const ptrdiff_t strips = (gates * units - 1) / LANES + 1, rows = block->rows;
    const pieces across = cut_evenly(block->last, FUSED_VECTORS);
    const int has_tape = block->has_tape;
    for (ptrdiff_t r = 0; r < rows; r++) {
        const fused_row row = {&AT(fields[0], r, 0), &AT(fields[1], r, 0), &AT(fields[2], r, 0),
                               &AT(fields[3], r, 0), fields[4].data ? &AT(fields[4], r, 0) : NULL};
        for (unsigned turn = 0; turn < across.count; turn++) {
            /* Odd rows walk back, to begin with the weights that are still in cache. */
            const unsigned piece = r & 1 ? across.count - 1 - turn : turn;
            const ptrdiff_t first = piece * across.size + smaller(piece, across.longer);
            const ptrdiff_t count = across.size + (piece < across.longer);
#define STRIPS(n) \
    case n: if (n <= FUSED_VECTORS * gates) step_units(gates, n, &row, first, weights, units, has_tape); break;
            switch (smaller(count * gates, strips - first * gates)) {
                STRIPS(1) STRIPS(2) STRIPS(3) STRIPS(4) STRIPS(5) STRIPS(6)
                STRIPS(7) STRIPS(8) STRIPS(9) STRIPS(10) STRIPS(11) STRIPS(12)
            }
        }
    }
}

static void lstm_fused(const lf_op *cell, const lf_op *op, int state, lf_strips weights,
                       const lf_block *block) {
    const lf_rows fields[] = {VALUE(0), VALUE(2), VALUE(1), block->values[state],
                              block->values[cell->operands[1]]};
    run_fused(4, fields, op->units, weights, block);
}

static void gru_fused(const lf_op *gates, const lf_op *op, int state, lf_strips weights,
                      const lf_block *block) {
    (void)gates;
    const lf_rows fields[] = {VALUE(0), VALUE(2), VALUE(3), block->values[state], VALUE(5)};
    run_fused(3, fields, op->units, weights, block);
}

#endif
