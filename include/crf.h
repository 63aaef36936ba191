/* A linear-chain CRF on one sequence. Paths are summed as logarithms, but each step's sums are one
 * product of the exponentials of those, relative to the largest, with the transitions'. */
#ifndef LF_CRF_H
#define LF_CRF_H

#include "attention.h"
#include "losses.h"

/* A smaller sum may have lost terms to underflow, so it is redone in logarithms. */
#define LEAST_SUM BY_DTYPE(1e-18f, 1e-170)
/* The transitions' marginals are summed over this many steps at a time, between which it can stop. */
#define PAIRED_STEPS 128

/* log Σ exp(a + b) */
static real log_sum(const real *a, const real *b, ptrdiff_t count) {
    double top = -INFINITY, total = 0;
    for (ptrdiff_t i = 0; i < count; i++) top = a[i] + b[i] > top ? a[i] + b[i] : top;
    for (ptrdiff_t i = 0; i < count; i++) total += exp(a[i] + b[i] - top);
    return top == -INFINITY ? top : top + log(total);
}

/* Writes exp(logs − top), and returns top, the largest of them. */
INLINE real relative_exponentials(real *out, const real *logs, ptrdiff_t count) {
    real top = -INFINITY;
    for (ptrdiff_t i = 0; i < count; i++) top = logs[i] > top ? logs[i] : top;
    for (ptrdiff_t i = 0; i < count; i += LANES)
        v_store_first(out + i, v_exp(v_load_first(logs + i, count - i) - top), count - i);
    return top;
}

/* out = row · matrix */
INLINE void times_square(real *out, real *row, lf_rows matrix, ptrdiff_t tags) {
    memset(out, 0, tags * sizeof(real));
    add_product((lf_rows){(char *)out, 0}, (lf_rows){(char *)row, 0}, 0, matrix, 1, tags, tags);
}

INLINE lf_rows rows_from(lf_rows rows, ptrdiff_t first) {
    return (lf_rows){(char *)row_of(rows, first), rows.stride};
}

/* Fills the scratch and the last marginals. Returns log Z. */
static double crf_forward(const lf_crf *c) {
    const ptrdiff_t tags = c->tags;
    real top = 0, total = 0;
    memcpy(c->paths.data, c->scores.data, tags * sizeof(real));
    for (ptrdiff_t t = 0; t < c->steps; t++) {
        if (lf_should_stop(c->watch, t)) return 0;
        real *paths = row_of(c->paths, t), *sums = row_of(c->sums, t);
        const real *scores = row_of(c->scores, t);
        if (t) {
            times_square(sums, row_of(c->shares, t - 1), c->factors_out_of, tags);
            for (ptrdiff_t j = 0; j < tags; j += LANES) {
                vec before = v_log(v_load_first(sums + j, tags - j)) + (top + (real)c->highest);
                v_store_first(paths + j, before + v_load_first(scores + j, tags - j), tags - j);
            }
            for (ptrdiff_t j = 0; j < tags; j++)
                if (sums[j] < LEAST_SUM)
                    paths[j] =
                        scores[j] + log_sum(row_of(c->paths, t - 1), row_of(c->into, j), tags);
        }
        top = relative_exponentials(row_of(c->shares, t), paths, tags);
    }
    real *marginals = row_of(c->marginals, c->steps - 1), *last = row_of(c->shares, c->steps - 1);
    for (ptrdiff_t j = 0; j < tags; j++) total += last[j];
    for (ptrdiff_t j = 0; j < tags; j++) marginals[j] = c->weight * last[j] / total;
    return top + log(total);
}

/* Hands the marginal of tag j at step t back to the step before, in logarithms. */
static void crf_rare_pairs(const lf_crf *c, ptrdiff_t t, ptrdiff_t j) {
    const real *paths = row_of(c->paths, t - 1), *into = row_of(c->into, j);
    const real before = log_sum(paths, into, c->tags), marginal = row_of(c->marginals, t)[j];
    for (ptrdiff_t i = 0; i < c->tags; i++) {
        real pair = marginal * exp(paths[i] + into[i] - before);
        row_of(c->marginals, t - 1)[i] += pair;
        row_of(c->rare_pairs, j)[i] += pair;
    }
}

static double crf_marginals(const lf_crf *c) {
    const ptrdiff_t tags = c->tags;
    const double log_z = crf_forward(c);
    for (ptrdiff_t t = c->steps - 1; t > 0; t--) {
        if (lf_should_stop(c->watch, c->steps - 1 - t)) return 0;
        /* Each sum gives way to its marginal over it, which is zero where the sum is too small. */
        real *scales = row_of(c->sums, t), *earlier = row_of(c->marginals, t - 1);
        const real *marginals = row_of(c->marginals, t), *shares = row_of(c->shares, t - 1);
        for (ptrdiff_t j = 0; j < tags; j += LANES) {
            vec sum = v_load_first(scales + j, tags - j);
            vec scale = v_load_first(marginals + j, tags - j) / sum;
            v_store_first(scales + j, v_keep(~(sum < LEAST_SUM), scale), tags - j);
        }
        times_square(earlier, scales, c->factors_into, tags);
        for (ptrdiff_t i = 0; i < tags; i += LANES) {
            vec share = v_load_first(shares + i, tags - i);
            v_store_first(earlier + i, v_load_first(earlier + i, tags - i) * share, tags - i);
        }
        for (ptrdiff_t j = 0; j < tags; j++)
            if (scales[j] == 0 && marginals[j] != 0) crf_rare_pairs(c, t, j);
    }
    for (ptrdiff_t t = 1; t < c->steps && !lf_should_stop(c->watch, t - 1); t += PAIRED_STEPS)
        add_product(c->pairs, rows_from(c->sums, t), 1, rows_from(c->shares, t - 1), tags,
                    smaller(PAIRED_STEPS, c->steps - t), tags);
    return log_z;
}

/* Fills `paths` with the score of the best path that ends in each tag at each step. */
static void crf_best_paths(const lf_crf *c) {
    const ptrdiff_t tags = c->tags;
    memcpy(c->paths.data, c->scores.data, tags * sizeof(real));
    for (ptrdiff_t t = 1; t < c->steps && !lf_should_stop(c->watch, t - 1); t++)
        for (ptrdiff_t j = 0; j < tags; j += LANES) {
            const real *earlier = row_of(c->paths, t - 1);
            vec best = v_splat(-INFINITY);
            for (ptrdiff_t i = 0; i < tags; i++) {
                vec transitions = v_load_first(row_of(c->out_of, i) + j, tags - j);
                best = v_at_least(best, transitions + earlier[i]);
            }
            best += v_load_first(row_of(c->scores, t) + j, tags - j);
            v_store_first(row_of(c->paths, t) + j, best, tags - j);
        }
}

#endif
