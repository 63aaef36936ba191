/* Softmax as a layer, or its logarithm, on rows that need be neither aligned nor padded. Backward
 * reads the probabilities in both cases. */
#ifndef LF_SOFTMAX_H
#define LF_SOFTMAX_H

#include "losses.h"
#include "rows.h"

/* Each pass goes over this many rows, so that one row's latencies hide behind the next. */
#define SOFTMAX_ROWS 4

/* These two are `largest_of` and `sum_exponentials` for a row of any width. */
INLINE real largest_logit(const real *row, ptrdiff_t width) {
    if (width >= LANES) return largest_of(row, width);
    real largest = row[0];
    for (ptrdiff_t k = 1; k < width; k++) largest = row[k] > largest ? row[k] : largest;
    return largest;
}

INLINE real total_of_powers(real *out, const real *row, ptrdiff_t width, real shift) {
    if (width >= LANES) return sum_exponentials(out, row, width, shift);
    const vec powers = v_keep(v_first_lanes(width), v_exp(v_load_first(row, width) - shift));
    v_store_first(out, powers, width);
    return v_total(powers)[0];
}

INLINE void subtract_both(real *out, const real *x, real first, real second, ptrdiff_t k,
                          const int count, ptrdiff_t lanes) {
    EACH_OF_BLOCK(v, at, k, count)
        v_store_first(out + at, v_load_first(x + at, lanes) - first - second, lanes);
}

/* `probabilities` may be `out` itself. With `is_log`, they are then written over. */
static void softmax(lf_rows out, lf_rows probabilities, lf_rows x, ptrdiff_t rows, ptrdiff_t width,
                    int is_log) {
    const int is_kept = probabilities.data != out.data;
    for (ptrdiff_t first = 0; first < rows; first += SOFTMAX_ROWS) {
        const ptrdiff_t count = smaller(SOFTMAX_ROWS, rows - first);
        real largest[SOFTMAX_ROWS], total[SOFTMAX_ROWS];
        for (ptrdiff_t r = 0; r < count; r++) largest[r] = largest_logit(row_of(x, first + r), width);
        for (ptrdiff_t r = 0; r < count; r++)
            total[r] = total_of_powers(row_of(probabilities, first + r), row_of(x, first + r), width,
                                       largest[r]);
        for (ptrdiff_t r = 0; r < count; r++) {
            real *own = row_of(probabilities, first + r), *y = row_of(out, first + r);
            const real scale = 1 / total[r];
            if (width < LANES) for (ptrdiff_t k = 0; k < width; k++) own[k] *= scale;
            else if (is_kept || !is_log) scale_row(own, width, scale);
            if (is_log) {
                const real log_total = BY_DTYPE(logf, log)(total[r]);
                COVERING_ROW(width, subtract_both, y, row_of(x, first + r), largest[r], log_total);
            } else if (is_kept) {
                COVERING_ROW(width, copy_block, y, own, 1, 0);
            }
        }
    }
}

INLINE void add_pulls(vec sums[ROW_BLOCK], const real *p, const real *dy, int is_log, ptrdiff_t k,
                      const int count, ptrdiff_t lanes) {
    EACH_OF_BLOCK(v, at, k, count)
        sums[v] = v_fma(v_load_first(dy + at, lanes),
                        is_log ? v_splat(1) : v_load_first(p + at, lanes), sums[v]);
}

INLINE void write_pulls(real *dx, const real *p, const real *dy, vec total, int is_log, ptrdiff_t k,
                        const int count, ptrdiff_t lanes) {
    EACH_OF_BLOCK(v, at, k, count) {
        const vec own = v_load_first(p + at, lanes), d = v_load_first(dy + at, lanes);
        v_store_first(dx + at, is_log ? d - own * total : own * (d - total), lanes);
    }
}

static void softmax_backward(lf_rows dx, lf_rows probabilities, lf_rows dy, ptrdiff_t rows,
                             ptrdiff_t width, int is_log) {
    for (ptrdiff_t r = 0; r < rows; r++) {
        const real *p = row_of(probabilities, r), *d = row_of(dy, r);
        vec sums[ROW_BLOCK] = {0};
        ALONG_ROW(width, add_pulls, sums, p, d, is_log);
        const vec total = v_total((sums[0] + sums[1]) + (sums[2] + sums[3]));
        COVERING_ROW(width, write_pulls, row_of(dx, r), p, d, total, is_log);
    }
}

#endif
