/* Moving rows of `width` elements between callers' arrays and the engine's padded rows. */
#ifndef LF_ROWS_H
#define LF_ROWS_H

#include "kernels.h"
#include "simd.h"

INLINE real *row_of(lf_rows rows, ptrdiff_t row) { return (real *)(rows.data + row * rows.stride); }

/* Without places, the rows are the first sequence's, in order. */
INLINE real *row_at(lf_sequences sequences, const lf_place *places, ptrdiff_t row) {
    const lf_place place = places ? places[row] : (lf_place){0, row};
    return (real *)(sequences.data + place.sequence * sequences.sequence_stride +
                    place.time * sequences.time_stride);
}

/* Neither side need be padded. A source without data is zeros. */
static void copy(lf_rows to, lf_rows from, ptrdiff_t rows, ptrdiff_t width, int add) {
    for (ptrdiff_t r = 0; r < rows; r++) {
        real *target = row_of(to, r);
        for (ptrdiff_t k = 0; k < width; k += LANES) {
            vec value = from.data ? v_load_first(row_of(from, r) + k, width - k) : v_zero();
            if (add) value += v_load_first(target + k, width - k);
            v_store_first(target + k, value, width - k);
        }
    }
}

static void gather(lf_rows to, const lf_sequences *array, const lf_place *places, ptrdiff_t rows,
                   ptrdiff_t width, int add) {
    const lf_sequences from = *array;
    for (ptrdiff_t r = 0; r < rows; r++) {
        const real *source = row_at(from, places, r);
        real *target = row_of(to, r);
        for (ptrdiff_t k = 0; k < width; k += LANES) {
            vec value = v_load_first(source + k, width - k);
            v_store(target + k, add ? value + v_load(target + k) : value);
        }
    }
}

/* Takes one gate from rows that hold `gates` of them. */
static void scatter(const lf_sequences *array, lf_rows from, const lf_place *places, ptrdiff_t rows,
                    ptrdiff_t width, ptrdiff_t gates) {
    const lf_sequences to = *array;
    for (ptrdiff_t r = 0; r < rows; r++) {
        const real *source = row_of(from, r);
        real *target = row_at(to, places, r);
        for (ptrdiff_t k = 0; k < width; k += LANES)
            v_store_first(target + k, v_load(source + k * gates), width - k);
    }
}

#endif
