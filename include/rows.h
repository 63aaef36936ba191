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

/* Each run is a place in `to`, a place in `from` and a length, all counting elements. */
static void copy_runs(char *to, const char *from, const int32_t *runs, ptrdiff_t count) {
    for (; count; count--, runs += 3) {
        real *target = (real *)to + runs[0];
        const real *source = (const real *)from + runs[1];
        /* The last vector overlaps the one before, so none is partial. */
        const ptrdiff_t last = runs[2] - LANES;
        for (ptrdiff_t k = 0; k < last; k += LANES) v_store(target + k, v_load(source + k));
        if (last >= 0) v_store(target + last, v_load(source + last));
        else v_store_first(target, v_load_first(source, runs[2]), runs[2]);
    }
}

/* Each pair is a place in `to` and one in `from`. */
static void copy_pairs(char *to, const char *from, const int32_t *pairs, ptrdiff_t count) {
    _Pragma("GCC unroll 4") for (ptrdiff_t k = 0; k < count; k++)
        ((real *)to)[pairs[2 * k]] = ((const real *)from)[pairs[2 * k + 1]];
}

#endif
