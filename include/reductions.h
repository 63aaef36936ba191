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

/* `winners`, if given, starts as zeros and gets the first row that holds each maximum. NaN wins. */
static void maximum_down(char *to, int64_t *winners, lf_rows from, ptrdiff_t rows,
                         ptrdiff_t width) {
    for (ptrdiff_t first = 0; first < rows; first += POOL_RUN) {
        ptrdiff_t count = smaller(POOL_RUN, rows - first);
        for (ptrdiff_t k = 0; k < width; k += LANES) {
            vec best = v_load_first((first ? (real *)to : row_of(from, 0)) + k, width - k);
            vec winner = v_splat(-1);
            if (!winners) {
                lf_rows run = {(char *)row_of(from, first), from.stride};
                best = largest_in_column(best, run, count, k, width);
            }
            for (ptrdiff_t r = 0; winners && r < count; r++) {
                vec value = v_load_first(row_of(from, first + r) + k, width - k);
                ivec wins = (value > best) | (value != value);
                best = v_select(wins, value, best);
                winner = v_select(wins, v_splat(r), winner);
            }
            v_store_first((real *)to + k, best, width - k);
            for (int lane = 0; winners && lane < smaller(LANES, width - k); lane++)
                if (winner[lane] >= 0) winners[k + lane] = first + (int64_t)winner[lane];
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
