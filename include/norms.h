/* Layer norm and batch norm as layers, on rows that need be neither aligned nor padded. */
#ifndef LF_NORMS_H
#define LF_NORMS_H

#include "rows.h"

/* One row of layer norm. With u = dy ⊙ weight: the sums are those of u and of u ⊙ (x − mean). */
typedef struct {
    const real *x, *dy, *weights;
    real *out, *d_weights;
    ptrdiff_t width;
    vec mean, scale, u_sum, u_products;
} norm_row;

INLINE void add_to_mean(norm_row *row, ptrdiff_t k, const int count, ptrdiff_t lanes) {
    vec sum = v_load_first(row->x + k, lanes);
    UNROLLED for (int v = 1; v < count; v++) sum += v_load(row->x + k + v * LANES);
    row->mean += sum;
}

INLINE void add_to_spread(const int backward, norm_row *row, ptrdiff_t k, const int count,
                          ptrdiff_t lanes) {
    vec squares = v_zero(), sum = v_zero(), products = v_zero();
    EACH_OF_BLOCK(v, at, k, count) {
        vec centred = v_load_first(row->x + at, lanes) - row->mean;
        if (lanes < LANES) centred = v_keep(v_first_lanes(lanes), centred);
        squares = v_fma(centred, centred, squares);
        if (!backward) continue;
        const vec u = v_load_first(row->dy + at, lanes) * v_load_first(row->weights + at, lanes);
        sum += u;
        products = v_fma(u, centred, products);
    }
    row->scale += squares, row->u_sum += sum, row->u_products += products;
}

INLINE void finish_row(const int backward, const norm_row *row, ptrdiff_t k, const int count,
                       ptrdiff_t lanes) {
    EACH_OF_BLOCK(v, at, k, count) {
        const vec normal = (v_load_first(row->x + at, lanes) - row->mean) * row->scale;
        const vec weight = v_load_first(row->weights + at, lanes);
        vec result;
        if (backward) {
            /* Each row of these has room for a whole last vector. */
            real *of_weight = row->d_weights + at, *of_bias = of_weight + row->width + LANES;
            const vec dy = v_load_first(row->dy + at, lanes);
            v_store(of_weight, v_fma(dy, normal, v_load(of_weight)));
            v_store(of_bias, dy + v_load(of_bias));
            result = (dy * weight - v_fma(normal, row->u_products, row->u_sum)) * row->scale;
        } else {
            result = v_fma(normal, weight, v_load_first(row->weights + row->width + at, lanes));
        }
        if (row->out) v_store_first(row->out + at, result, lanes);
    }
}

INLINE void normalise_each_row(const int backward, const lf_norm norm) {
    const real share = (real)1 / norm.width;
    for (ptrdiff_t r = 0; r < norm.rows; r++) {
        norm_row row = {.x = row_of(norm.x, r), .dy = backward ? row_of(norm.dy, r) : NULL,
                        .out = norm.out.data ? row_of(norm.out, r) : NULL, .width = norm.width,
                        .weights = (const real *)norm.weights, .d_weights = (real *)norm.d_weights};
        ALONG_ROW(norm.width, add_to_mean, &row);
        row.mean = v_total(row.mean) * share;
        ALONG_ROW(norm.width, add_to_spread, backward, &row);
        row.scale = 1 / v_sqrt(v_total(row.scale) * share + (real)norm.epsilon);
        row.u_sum = v_total(row.u_sum) * share;
        row.u_products = v_total(row.u_products) * share * row.scale;
        ALONG_ROW(norm.width, finish_row, backward, &row);
    }
}

static void layer_norm(const lf_norm *norm) {
    if (norm->dy.data) normalise_each_row(1, *norm);
    else normalise_each_row(0, *norm);
}

/* Each run of rows is summed apart while it is in cache, and the runs are added in doubles. */
#define MOMENT_RUN 32

INLINE void add_columns(double *sums, lf_rows x, lf_rows d, const real *mean, ptrdiff_t first,
                        ptrdiff_t last, ptrdiff_t width, ptrdiff_t k, const int count,
                        ptrdiff_t lanes) {
    vec terms[ROW_BLOCK] = {0}, products[ROW_BLOCK] = {0};
    for (ptrdiff_t r = first; r < last; r++)
        EACH_OF_BLOCK(v, at, k, count) {
            const vec centred = load_at(x, r, at, lanes) - v_load_first(mean + at, lanes);
            const vec term = d.data ? load_at(d, r, at, lanes) : centred;
            terms[v] += term;
            products[v] = v_fma(term, centred, products[v]);
        }
    EACH_OF_BLOCK(v, at, k, count) {
        real found[2][LANES];
        v_store(found[0], terms[v]), v_store(found[1], products[v]);
        for (int lane = 0; lane < lanes; lane++)
            sums[at + lane] += found[0][lane], sums[width + at + lane] += found[1][lane];
    }
}

/* Adds Σ d to the first `width` sums, and Σ d ⊙ (x − mean) to the next. Without data, d is
 * x − mean. */
static void add_moments(double *sums, lf_rows x, lf_rows d, const char *mean, ptrdiff_t rows,
                        ptrdiff_t width) {
    for (ptrdiff_t first = 0; first < rows; first += MOMENT_RUN) {
        const ptrdiff_t last = smaller(first + MOMENT_RUN, rows);
        ALONG_ROW(width, add_columns, sums, x, d, (const real *)mean, first, last, width);
    }
}

/* The rows that share each load of the factors. */
#define STANDARD_RUN 8

INLINE void standardise_block(lf_rows y, lf_rows x, lf_rows d, lf_rows factors, ptrdiff_t first,
                              ptrdiff_t last, ptrdiff_t k, const int count, ptrdiff_t lanes) {
    vec mean[ROW_BLOCK], slope[ROW_BLOCK], shift[ROW_BLOCK], gain[ROW_BLOCK];
    EACH_OF_BLOCK(v, at, k, count) {
        mean[v] = load_at(factors, 0, at, lanes), slope[v] = load_at(factors, 1, at, lanes);
        shift[v] = load_at(factors, 2, at, lanes), gain[v] = load_at(factors, 3, at, lanes);
    }
    for (ptrdiff_t r = first; r < last; r++) {
        vec sums[ROW_BLOCK] = {0};
        if (x.data) EACH_OF_BLOCK(v, at, k, count)
            sums[v] = v_fma(load_at(x, r, at, lanes) - mean[v], slope[v], shift[v]);
        if (d.data) EACH_OF_BLOCK(v, at, k, count)
            sums[v] = v_fma(load_at(d, r, at, lanes), gain[v], sums[v]);
        EACH_OF_BLOCK(v, at, k, count) store_at(y, r, at, lanes, sums[v]);
    }
}

/* y = (x − mean) ⊙ slope + shift + d ⊙ gain, where those are the four rows of `factors`. The term
 * of an x or a d without data is left out. */
static void standardise(lf_rows y, lf_rows x, lf_rows d, const char *factors, ptrdiff_t rows,
                        ptrdiff_t width) {
    const lf_rows factor_rows = {(char *)factors, width * sizeof(real)};
    for (ptrdiff_t r = 0; r < rows; r += STANDARD_RUN)
        COVERING_ROW(width, standardise_block, y, x, d, factor_rows, r,
                     smaller(r + STANDARD_RUN, rows));
}

#endif
