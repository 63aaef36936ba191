/* Reduce: sums and maxima of at least one term, down the rows of a matrix or along each. */
#ifndef LF_REDUCTIONS_H
#define LF_REDUCTIONS_H

#include "rows.h"

/* Rows are taken in runs that stay in cache while each column passes over them. Summing each run
 * apart also keeps the rounding error of a long sequence small. */
#define POOL_RUN 128
/* The runs' sums are added in doubles, for this many vectors of a row at a time. */
#define POOL_VECTORS 64
typedef double totals __attribute__((vector_size(8 * LANES)));

/* Adds the run of rows from `first` on to the totals `before`, and after the last writes the result. */
INLINE void sum_run(real *to, totals *before, lf_rows from, ptrdiff_t first, ptrdiff_t rows,
                    real divisor, ptrdiff_t k, const int count, ptrdiff_t lanes) {
    const ptrdiff_t last = smaller(first + POOL_RUN, rows);
    vec sums[ROW_BLOCK] = {0};
    for (ptrdiff_t r = first; r < last; r++)
        EACH_OF_BLOCK(v, at, k, count) sums[v] += load_at(from, r, at, lanes);
    EACH_OF_BLOCK(v, at, k, count) {
        if (rows > POOL_RUN) {
            const totals total = __builtin_convertvector(sums[v], totals);
            before[at / LANES] = first ? before[at / LANES] + total : total;
            sums[v] = __builtin_convertvector(before[at / LANES], vec);
        }
        if (last == rows) v_store_first(to + at, sums[v] / divisor, lanes);
    }
}

static void sum_down(char *to, lf_rows from, ptrdiff_t rows, ptrdiff_t width, double divisor) {
    for (ptrdiff_t start = 0; start < width; start += POOL_VECTORS * LANES) {
        const ptrdiff_t own = smaller(POOL_VECTORS * LANES, width - start);
        const lf_rows columns = {from.data + start * sizeof(real), from.stride};
        totals before[POOL_VECTORS];
        for (ptrdiff_t first = 0; first < rows; first += POOL_RUN)
            ALONG_ROW(own, sum_run, (real *)to + start, before, columns, first, rows, divisor);
    }
}

/* Without a step to find, only one instruction of each row has to wait for the row before. */
INLINE vec largest_in_column(vec best, lf_rows from, ptrdiff_t rows, ptrdiff_t k, ptrdiff_t width) {
    ivec has_nan = {0};
    for (ptrdiff_t r = 0; r < rows; r++) {
        vec value = v_load_first(row_of(from, r) + k, width - k);
        best = v_at_least(best, value);
        has_nan |= value != value;
    }
    return v_select(has_nan, v_splat(NAN), best);
}

/* Goes on from `start` through the `rows` rows from `first` on. */
INLINE void find_winners(real *to, int64_t *winners, const real *start, lf_rows from, ptrdiff_t first,
                         ptrdiff_t rows, ptrdiff_t k, const int count, ptrdiff_t lanes) {
    vec best[ROW_BLOCK];
    ivec winner[ROW_BLOCK] = {0}, place = {0};
    EACH_OF_BLOCK(v, at, k, count) best[v] = v_load_first(start + at, lanes);
    for (ptrdiff_t r = first; r < first + rows; r++) {
        /* Counting from 1 leaves 0 where no row has won. */
        place += 1;
        EACH_OF_BLOCK(v, at, k, count) {
            const vec value = load_at(from, r, at, lanes);
            const ivec is_nan = value != value;
            winner[v] = (ivec)v_select((value > best[v]) | is_nan, (vec)place, (vec)winner[v]);
            /* All ones are a NaN too. */
            best[v] = (vec)((ivec)v_at_least(best[v], value) | is_nan);
        }
    }
    EACH_OF_BLOCK(v, at, k, count) {
        lane_int places[LANES];
        memcpy(places, &winner[v], sizeof places);
        v_store_first(to + at, best[v], lanes);
        for (ptrdiff_t lane = 0; lane < lanes; lane++)
            winners[at + lane] = places[lane] ? first + places[lane] - 1 : winners[at + lane];
    }
}

/* `winners`, if given, starts as zeros and gets the first row that holds each maximum. NaN wins. */
static void maximum_down(char *to, int64_t *winners, lf_rows from, ptrdiff_t rows,
                         ptrdiff_t width) {
    for (ptrdiff_t first = 0; first < rows; first += POOL_RUN) {
        const ptrdiff_t count = smaller(POOL_RUN, rows - first);
        const real *start = first ? (real *)to : row_of(from, 0);
        const lf_rows run = {(char *)row_of(from, first), from.stride};
        if (winners) COVERING_ROW(width, find_winners, (real *)to, winners, start, from, first, count);
        for (ptrdiff_t k = 0; !winners && k < width; k += LANES) {
            const vec best = largest_in_column(v_load_first(start + k, width - k), run, count, k, width);
            v_store_first((real *)to + k, best, width - k);
        }
    }
}

static void sum_along(char *to, lf_rows from, ptrdiff_t rows, ptrdiff_t width) {
    for (ptrdiff_t r = 0; r < rows; r++) {
        const real *terms = row_of(from, r);
        double total = 0;
        for (ptrdiff_t k = 0; k < width;) {
            const ptrdiff_t end = smaller(k + POOL_RUN * LANES, width);
            vec sums[4] = {0};
            for (; k + 4 * LANES <= end; k += 4 * LANES)
                UNROLLED for (int s = 0; s < 4; s++) sums[s] += v_load(terms + k + s * LANES);
            for (; k < end; k += LANES) sums[0] += v_load_first(terms + k, end - k);
            total += v_total((sums[0] + sums[1]) + (sums[2] + sums[3]))[0];
        }
        ((real *)to)[r] = total;
    }
}

static void maximum_along(char *to, lf_rows from, ptrdiff_t rows, ptrdiff_t width) {
    const ptrdiff_t vectors = width / LANES, tail = width % LANES;
    for (ptrdiff_t r = 0; r < rows; r++) {
        const real *terms = row_of(from, r);
        vec lanes = v_splat(-INFINITY);
        if (tail)
            lanes = v_select(v_first_lanes(tail), v_load_first(terms + width - tail, tail), lanes);
        lanes = largest_in_column(lanes, (lf_rows){(char *)terms, VECTOR_BYTES}, vectors, 0, LANES);
        real best = lanes[0];
        for (int lane = 1; lane < LANES; lane++)
            best = lanes[lane] > best || lanes[lane] != lanes[lane] ? lanes[lane] : best;
        ((real *)to)[r] = best;
    }
}

#endif
