/* Parameters between the layout that users see and the strips that products read.
 *
 * Each function handles the vectors of units [first, last), of every gate. Padding is zero.
 */
#ifndef LF_PACKING_H
#define LF_PACKING_H

#include "kernels.h"
#include "simd.h"

INLINE char *strip_at(lf_strips strips, ptrdiff_t strip, ptrdiff_t depth) {
    return strips.data + strip * strips.strip_stride + depth * strips.depth_stride;
}

/* Finds the matrix row in each lane of a strip, or NULL. Returns 0 if the strip has none. */
INLINE int rows_in_strip(lf_matrix matrix, ptrdiff_t strip, real *rows[LANES]) {
    const ptrdiff_t first_unit = strip / matrix.gates * LANES;
    const ptrdiff_t live = smaller(LANES, matrix.units - first_unit);
    const ptrdiff_t pitch = matrix.tight ? live : LANES, column = strip % matrix.gates * LANES;
    ptrdiff_t gate = column / pitch, unit = column % pitch;
    for (int lane = 0; lane < LANES; lane++) {
        ptrdiff_t row = gate * matrix.units + first_unit + unit;
        rows[lane] = gate < matrix.gates && unit < live ? (real *)matrix.data + row * matrix.depth
                                                        : NULL;
        if (++unit == pitch) unit = 0, gate++;
    }
    return rows[0] != NULL;
}

/* For x · Wᵀ: a strip's lanes are rows of W. */
static void pack(lf_strips to, lf_matrix from, ptrdiff_t first, ptrdiff_t last) {
    real *rows[LANES];
    for (ptrdiff_t strip = first * from.gates; strip < last * from.gates; strip++) {
        if (!rows_in_strip(from, strip, rows)) break;
        for (ptrdiff_t k = 0; k < from.depth; k += LANES) {
            vec square[LANES];
            UNROLLED for (int r = 0; r < LANES; r++)
                square[r] = rows[r] ? v_load_first(rows[r] + k, from.depth - k) : v_zero();
            v_transpose(square);
            UNROLLED for (int r = 0; r < LANES; r++)
                if (k + r < from.depth) v_store(strip_at(to, strip, k + r), square[r]);
        }
    }
}

/* The inverse of pack, for gradients. */
static void unpack(lf_matrix to, lf_strips from, ptrdiff_t first, ptrdiff_t last, int add) {
    real *rows[LANES];
    for (ptrdiff_t strip = first * to.gates; strip < last * to.gates; strip++) {
        if (!rows_in_strip(to, strip, rows)) break;
        for (ptrdiff_t k = 0; k < to.depth; k += LANES) {
            vec square[LANES];
            UNROLLED for (int r = 0; r < LANES; r++)
                square[r] = k + r < to.depth ? v_load(strip_at(from, strip, k + r)) : v_zero();
            v_transpose(square);
            UNROLLED for (int r = 0; r < LANES; r++) {
                if (!rows[r]) break;
                if (add) square[r] += v_load_first(rows[r] + k, to.depth - k);
                v_store_first(rows[r] + k, square[r], to.depth - k);
            }
        }
    }
}

/* For gradient · W: the depth runs over a row of gates, and a strip is a vector of inputs. */
static void pack_transposed(lf_strips to, lf_matrix from, ptrdiff_t first, ptrdiff_t last) {
    real *rows[LANES];
    for (ptrdiff_t strip = first * from.gates; strip < last * from.gates; strip++) {
        if (!rows_in_strip(from, strip, rows)) break;
        for (ptrdiff_t k = 0; k < from.depth; k += LANES)
            for (int r = 0; r < LANES; r++)
                v_store(strip_at(to, k / LANES, strip * LANES + r),
                        rows[r] ? v_load_first(rows[r] + k, from.depth - k) : v_zero());
    }
}

/* One gate's vector, from the last `live` units of each gate side by side. */
INLINE vec loose_gate(const void *tail, int gate, ptrdiff_t live) {
    return v_keep(v_first_lanes(live), v_load((const real *)tail + gate * live));
}

static void loosen(lf_rows tails, ptrdiff_t rows, ptrdiff_t gates, ptrdiff_t live) {
    for (ptrdiff_t r = 0; r < rows; r++) {
        real *tail = (real *)(tails.data + r * tails.stride);
        vec loose[LF_MAX_GATES];
        UNROLLED for (int gate = 0; gate < LF_MAX_GATES; gate++)
            loose[gate] = gate < gates ? loose_gate(tail, gate, live) : v_zero();
        UNROLLED for (int gate = 0; gate < LF_MAX_GATES; gate++)
            if (gate < gates) v_store(tail + gate * LANES, loose[gate]);
    }
}

static void tighten(lf_rows tails, ptrdiff_t rows, ptrdiff_t gates, ptrdiff_t live) {
    for (ptrdiff_t r = 0; r < rows; r++) {
        real *tail = (real *)(tails.data + r * tails.stride);
        vec loose[LF_MAX_GATES];
        UNROLLED for (int gate = 1; gate < LF_MAX_GATES; gate++)
            loose[gate] = gate < gates ? v_load(tail + gate * LANES) : v_zero();
        UNROLLED for (int gate = 1; gate < LF_MAX_GATES; gate++)
            if (gate < gates) v_store(tail + gate * live, loose[gate]);
    }
}

#endif
