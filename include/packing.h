/* Parameters between the layout that users see and the strips that products read.
 *
 * Each function handles the vectors of units [first, last), of every gate. Padding is zero.
 */
#ifndef LF_PACKING_H
#define LF_PACKING_H

#include "kernels.h"
#include "simd.h"

INLINE real *matrix_row(lf_matrix matrix, ptrdiff_t gate, ptrdiff_t unit) {
    return (real *)matrix.data + (gate * matrix.units + unit) * matrix.depth;
}

INLINE char *strip_at(lf_strips strips, ptrdiff_t strip, ptrdiff_t depth) {
    return strips.data + strip * strips.strip_stride + depth * strips.depth_stride;
}

/* For x · Wᵀ: a strip is one gate of one vector of units. */
static void pack(lf_strips to, lf_matrix from, ptrdiff_t first, ptrdiff_t last) {
    for (ptrdiff_t v = first; v < last; v++)
        for (ptrdiff_t gate = 0; gate < from.gates; gate++) {
            const real *rows = matrix_row(from, gate, v * LANES);
            ptrdiff_t live = from.units - v * LANES, strip = v * from.gates + gate;
            if (from.depth == 1) {
                v_store(strip_at(to, strip, 0), v_load_first(rows, live));
                continue;
            }
            for (ptrdiff_t k = 0; k < from.depth; k += LANES) {
                vec square[LANES];
                UNROLLED for (int r = 0; r < LANES; r++)
                    square[r] = r < live ? v_load_first(rows + r * from.depth + k, from.depth - k)
                                         : v_zero();
                v_transpose(square);
                UNROLLED for (int r = 0; r < LANES; r++)
                    if (k + r < from.depth) v_store(strip_at(to, strip, k + r), square[r]);
            }
        }
}

/* The inverse of pack, for gradients. */
static void unpack(lf_matrix to, lf_strips from, ptrdiff_t first, ptrdiff_t last, int add) {
    for (ptrdiff_t v = first; v < last; v++)
        for (ptrdiff_t k = 0; k < to.depth; k += LANES)
            for (ptrdiff_t gate = 0; gate < to.gates; gate++) {
                real *rows = matrix_row(to, gate, v * LANES) + k;
                ptrdiff_t live = to.units - v * LANES, strip = v * to.gates + gate;
                vec square[LANES];
                UNROLLED for (int r = 0; r < LANES; r++)
                    square[r] = k + r < to.depth ? v_load(strip_at(from, strip, k + r)) : v_zero();
                v_transpose(square);
                UNROLLED for (int r = 0; r < LANES; r++) {
                    if (r >= live) break;
                    if (add) square[r] += v_load_first(rows + r * to.depth, to.depth - k);
                    v_store_first(rows + r * to.depth, square[r], to.depth - k);
                }
            }
}

/* For gradient · W: the depth runs over a padded row of gates, and a strip is a vector of inputs. */
static void pack_transposed(lf_strips to, lf_matrix from, ptrdiff_t first, ptrdiff_t last) {
    for (ptrdiff_t v = first; v < last; v++)
        for (ptrdiff_t gate = 0; gate < from.gates; gate++) {
            const real *rows = matrix_row(from, gate, v * LANES);
            ptrdiff_t live = from.units - v * LANES, depth = (v * from.gates + gate) * LANES;
            for (ptrdiff_t k = 0; k < from.depth; k += LANES)
                for (int r = 0; r < LANES; r++)
                    v_store(strip_at(to, k / LANES, depth + r),
                            r < live ? v_load_first(rows + r * from.depth + k, from.depth - k)
                                     : v_zero());
        }
}

#endif
