/* Moving rows of `width` elements between callers' arrays and the engine's padded rows. */
#ifndef LF_ROWS_H
#define LF_ROWS_H

#include "kernels.h"
#include "simd.h"

INLINE real *row_of(lf_rows rows, ptrdiff_t row) { return (real *)(rows.data + row * rows.stride); }

/* `lanes` elements of row r, from k on. */
INLINE vec load_at(lf_rows rows, ptrdiff_t r, ptrdiff_t k, ptrdiff_t lanes) {
    return v_load_first(row_of(rows, r) + k, lanes);
}
INLINE void store_at(lf_rows rows, ptrdiff_t r, ptrdiff_t k, ptrdiff_t lanes, vec value) {
    v_store_first(row_of(rows, r) + k, value, lanes);
}

/* Calls work(…, k, count, lanes) for `count` vectors of `lanes` elements from k on: blocks that
 * hide each other's latency, then single vectors, and then what is left of the row. */
#define ROW_BLOCK 4
#define WALK_ROW(may_overlap, width, work, ...)                                                  \
    do {                                                                                         \
        ptrdiff_t k_ = 0;                                                                        \
        for (; k_ + ROW_BLOCK * LANES <= (width); k_ += ROW_BLOCK * LANES)                       \
            work(__VA_ARGS__, k_, ROW_BLOCK, LANES);                                             \
        for (; (width) >= LANES && k_ + (may_overlap ? 1 : LANES) <= (width); k_ += LANES)       \
            work(__VA_ARGS__, smaller(k_, (width) - LANES), 1, LANES);                           \
        if (k_ < (width)) work(__VA_ARGS__, k_, 1, ((width) - k_) % LANES);                      \
    } while (0)
#define ALONG_ROW(...) WALK_ROW(0, __VA_ARGS__)
/* For work that may be done twice: the last vector overlaps the one before, and so is whole. */
#define COVERING_ROW(...) WALK_ROW(1, __VA_ARGS__)
#define EACH_OF_BLOCK(v, at, k, count) \
    UNROLLED for (ptrdiff_t v = 0, at = k; v < count; v++, at += LANES)

/* Without places, the rows are the first sequence's, in order. */
INLINE real *row_at(lf_sequences sequences, const lf_place *places, ptrdiff_t row) {
    const lf_place place = places ? places[row] : (lf_place){0, row};
    return (real *)(sequences.data + place.sequence * sequences.sequence_stride +
                    place.time * sequences.time_stride);
}

/* A source that is NULL is zeros. Its vectors lie `spacing` vectors apart. */
INLINE void copy_block(real *target, const real *source, ptrdiff_t spacing, const int add,
                       ptrdiff_t k, const int count, ptrdiff_t lanes) {
    EACH_OF_BLOCK(v, at, k, count) {
        vec value = source ? v_load_first(source + at * spacing, lanes) : v_zero();
        if (add) value += v_load_first(target + at, lanes);
        v_store_first(target + at, value, lanes);
    }
}

/* The last vector overlaps the one before, so it is added up before that one is written. */
static inline void add_row(void *to, const void *from, ptrdiff_t width) {
    real *target = to;
    const real *source = from;
    if (width < LANES) {
        if (width) copy_block(target, source, 1, 1, 0, 1, width);
        return;
    }
    const vec last = v_load(target + width - LANES) + v_load(source + width - LANES);
    ALONG_ROW((width - 1) / LANES * LANES, copy_block, target, source, 1, 1);
    v_store(target + width - LANES, last);
}

/* Neither side need be padded. A source without data is zeros. */
static void copy(lf_rows to, lf_rows from, ptrdiff_t rows, ptrdiff_t width, int add) {
    for (ptrdiff_t r = 0; r < rows; r++) {
        real *target = row_of(to, r);
        if (!from.data && !add) COVERING_ROW(width, copy_block, target, NULL, 1, 0);
        else if (!add) COVERING_ROW(width, copy_block, target, row_of(from, r), 1, 0);
        else if (from.data) add_row(target, row_of(from, r), width);
    }
}

/* Calls work(…, width), which is compiled apart for the narrow rows whose loops would cost more
 * than their copying. */
#define BY_WIDTH(width, work, ...)                                       \
    do {                                                                 \
        if (width == 1) work(__VA_ARGS__, 1);                            \
        else if (width < LANES) work(__VA_ARGS__, width);                \
        else if (width == LANES) work(__VA_ARGS__, LANES);               \
        else if (width < 2 * LANES) work(__VA_ARGS__, width);            \
        else if (width == 2 * LANES) work(__VA_ARGS__, 2 * LANES);       \
        else work(__VA_ARGS__, width);                                   \
    } while (0)

INLINE void gather_rows(lf_rows to, const lf_sequences from, const lf_place *places, ptrdiff_t rows,
                        const int add, size_t width) {
    for (ptrdiff_t r = 0; r < rows; r++) {
        const real *source = row_at(from, places, r);
        real *target = row_of(to, r);
        const size_t whole = width / LANES * LANES;
        for (size_t k = 0; k < whole; k += LANES) copy_block(target, source, 1, add, k, 1, LANES);
        if (whole == width) continue;
        vec value = v_load_first(source + whole, width % LANES);
        v_store(target + whole, add ? value + v_load(target + whole) : value);
    }
}

static void gather(lf_rows to, const lf_sequences *array, const lf_place *places, ptrdiff_t rows,
                   ptrdiff_t width, int add) {
    if (add) gather_rows(to, *array, places, rows, 1, width);
    else BY_WIDTH(width, gather_rows, to, *array, places, rows, 0);
}

INLINE void scatter_rows(const lf_sequences to, lf_rows from, const lf_place *places, ptrdiff_t rows,
                         ptrdiff_t width) {
    for (ptrdiff_t r = 0; r < rows; r++) {
        real *target = row_at(to, places, r);
        COVERING_ROW(width, copy_block, target, row_of(from, r), 1, 0);
    }
}

/* Takes one gate from rows that hold `gates` of them. */
static void scatter(const lf_sequences *array, lf_rows from, const lf_place *places, ptrdiff_t rows,
                    ptrdiff_t width, ptrdiff_t gates) {
    if (gates == 1) BY_WIDTH(width, scatter_rows, *array, from, places, rows);
    else
        for (ptrdiff_t r = 0; r < rows; r++)
            ALONG_ROW(width, copy_block, row_at(*array, places, r), row_of(from, r), gates, 0);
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
