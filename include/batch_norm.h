/* The two passes of batch norm over rows, which serve forward and backward. */
#ifndef LF_BATCH_NORM_H
#define LF_BATCH_NORM_H

#include "rows.h"

/* Each run of rows is summed apart while it is in cache, and the runs are added in doubles. */
#define MOMENT_RUN 32

/* Adds Σ d to the first `width` sums, and Σ d ⊙ (x − mean) to the next. Without data, d is
 * x − mean. */
static void add_moments(double *sums, lf_rows x, lf_rows d, const char *mean, ptrdiff_t rows,
                        ptrdiff_t width) {
    for (ptrdiff_t first = 0; first < rows; first += MOMENT_RUN) {
        const ptrdiff_t last = smaller(first + MOMENT_RUN, rows);
        for (ptrdiff_t k = 0; k < width; k += LANES) {
            const ptrdiff_t lanes = smaller(LANES, width - k);
            const vec centre = v_load_first((const real *)mean + k, lanes);
            vec sum = v_zero(), products = v_zero();
            for (ptrdiff_t r = first; r < last; r++) {
                const vec centred = v_load_first(row_of(x, r) + k, lanes) - centre;
                const vec term = d.data ? v_load_first(row_of(d, r) + k, lanes) : centred;
                sum += term;
                products = v_fma(term, centred, products);
            }
            for (int lane = 0; lane < lanes; lane++) {
                sums[k + lane] += sum[lane];
                sums[width + k + lane] += products[lane];
            }
        }
    }
}

/* y = (x − mean) ⊙ slope + shift + d ⊙ gain, where those are the four rows of `factors`. The term
 * of an x or a d without data is left out. */
static void standardise(lf_rows y, lf_rows x, lf_rows d, const char *factors, ptrdiff_t rows,
                        ptrdiff_t width) {
    const real *mean = (const real *)factors, *slope = mean + width, *shift = slope + width;
    const real *gain = shift + width;
    for (ptrdiff_t r = 0; r < rows; r++)
        for (ptrdiff_t k = 0; k < width; k += LANES) {
            const ptrdiff_t left = width - k;
            vec sum = v_zero();
            if (x.data)
                sum = v_fma(v_load_first(row_of(x, r) + k, left) - v_load_first(mean + k, left),
                            v_load_first(slope + k, left), v_load_first(shift + k, left));
            if (d.data)
                sum = v_fma(v_load_first(row_of(d, r) + k, left), v_load_first(gain + k, left), sum);
            v_store_first(row_of(y, r) + k, sum, left);
        }
}

#endif
