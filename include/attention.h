/* One sequence's attention: outputs += softmax(scores) · values, where the score of target t and
 * source s is queryₜ · keyₛ or, with a `score` vector, score · tanh(queryₜ + keyₛ).
 *
 * Rows are the caller's and are not padded. A target's result does not depend on the other targets.
 */
#ifndef LF_ATTENTION_H
#define LF_ATTENTION_H

#include "activations.h"
#include "product.h"
#include "rows.h"

/* Enough independent sums to hide the latency of a multiply-add. */
#define DOTS 4

/* out += left · right, or leftᵀ · right: whole vectors in the product's tiles, then the rest. */
static void add_product(lf_rows out, lf_rows left, int transposed, lf_rows right, ptrdiff_t rows,
                        ptrdiff_t depth, ptrdiff_t width) {
    const ptrdiff_t whole = width / LANES * LANES, item = sizeof(real);
    const lf_product p = {
        .rows = rows, .depth = depth, .strips = width / LANES,
        .left = {left.data, transposed ? item : left.stride},
        .left_depth_stride = transposed ? left.stride : item,
        .right = {right.data, right.stride, VECTOR_BYTES}, .start = out, .out = out};
    if (whole) multiply(&p);
    for (ptrdiff_t r = 0; r < rows && whole < width; r++) {
        vec sum = v_load_first(row_of(out, r) + whole, width - whole);
        for (ptrdiff_t k = 0; k < depth; k++)
            sum = v_fma(v_splat(transposed ? row_of(left, k)[r] : row_of(left, r)[k]),
                        v_load_first(row_of(right, k) + whole, width - whole), sum);
        v_store_first(row_of(out, r) + whole, sum, width - whole);
    }
}

INLINE void add_to_scores(vec sums[DOTS], const real *query, const real *const keys[DOTS],
                          const real *additive, ptrdiff_t k, ptrdiff_t lanes) {
    const vec q = v_load_first(query + k, lanes);
    UNROLLED for (int d = 0; d < DOTS; d++) {
        const vec key = v_load_first(keys[d] + k, lanes);
        sums[d] = additive ? v_fma(v_load_first(additive + k, lanes), v_tanh(q + key), sums[d])
                           : v_fma(q, key, sums[d]);
    }
}

/* The score of `query` with each of `count` keys. */
INLINE void score_keys(real *scores, const real *query, lf_rows keys, const real *additive,
                       ptrdiff_t count, ptrdiff_t width) {
    for (ptrdiff_t s = 0; s < count; s += DOTS) {
        vec sums[DOTS] = {{0}};
        const real *own[DOTS];
        UNROLLED for (int d = 0; d < DOTS; d++) own[d] = row_of(keys, smaller(s + d, count - 1));
        ptrdiff_t k = 0;
        for (; k + LANES <= width; k += LANES) add_to_scores(sums, query, own, additive, k, LANES);
        if (k < width) add_to_scores(sums, query, own, additive, k, width - k);
        UNROLLED for (int d = 0; d < DOTS; d++)
            if (s + d < count) scores[s + d] = v_total(sums[d])[0];
    }
}

/* Softmax in place over the visible scores. With none visible, every weight is zero. */
static void weigh_visible(real *scores, const unsigned char *visible, ptrdiff_t count) {
    real largest = -INFINITY;
    int any = 0;
    for (ptrdiff_t s = 0; s < count; s++) {
        if (visible && !visible[s]) scores[s] = -INFINITY;
        else any = 1;
        largest = scores[s] > largest ? scores[s] : largest;
    }
    vec total = v_zero();
    for (ptrdiff_t s = 0; s < count; s += LANES) {
        vec power = v_exp(v_load_first(scores + s, count - s) - largest);
        total += v_keep(v_first_lanes(count - s), power);
        v_store_first(scores + s, power, count - s);
    }
    total = v_total(total);
    for (ptrdiff_t s = 0; s < count; s += LANES)
        v_store_first(scores + s, any ? v_load_first(scores + s, count - s) / total : v_zero(),
                      count - s);
}

static void attend(const lf_attention *a) {
    const real *additive = (const real *)a->score;
    for (ptrdiff_t t = 0; t < a->targets; t++) {
        real *weights = row_of(a->weights, t), *query = row_of(a->queries, t);
        if (additive) score_keys(weights, query, a->keys, additive, a->sources, a->key_width);
        else score_keys(weights, query, a->keys, NULL, a->sources, a->key_width);
        weigh_visible(weights, a->visible, a->sources);
    }
    add_product(a->outputs, a->weights, 0, a->values, a->targets, a->sources, a->value_width);
}

INLINE void add_first(real *to, vec value, ptrdiff_t count) {
    v_store_first(to, v_load_first(to, count) + value, count);
}

/* The tanh is taken again, as keeping it would take targets × sources × width of memory. */
static void additive_backward(const lf_attention *a, const lf_attention *d, ptrdiff_t t) {
    const ptrdiff_t width = a->key_width;
    for (ptrdiff_t k = 0; k < width; k += LANES) {
        const vec query = v_load_first(row_of(a->queries, t) + k, width - k);
        const vec score = v_load_first((const real *)a->score + k, width - k);
        vec d_query = v_zero(), d_score = v_zero();
        for (ptrdiff_t s = 0; s < a->sources; s++) {
            const vec slope = v_splat(row_of(d->weights, t)[s]);
            const vec y = v_tanh(query + v_load_first(row_of(a->keys, s) + k, width - k));
            const vec d_sum = slope * score * (1 - y * y);
            d_query += d_sum;
            d_score = v_fma(slope, y, d_score);
            add_first(row_of(d->keys, s) + k, d_sum, width - k);
        }
        add_first(row_of(d->queries, t) + k, d_query, width - k);
        add_first((real *)d->score + k, d_score, width - k);
    }
}

/* From `d->outputs` to the gradient of one target's scores, in `d->weights`. */
INLINE void scores_backward(const lf_attention *a, const lf_attention *d, ptrdiff_t t) {
    const real *weights = row_of(a->weights, t);
    real *slopes = row_of(d->weights, t), mean = 0;
    score_keys(slopes, row_of(d->outputs, t), a->values, NULL, a->sources, a->value_width);
    for (ptrdiff_t s = 0; s < a->sources; s++) mean += weights[s] * slopes[s];
    for (ptrdiff_t s = 0; s < a->sources; s++) slopes[s] = weights[s] * (slopes[s] - mean);
}

/* Reads `d->outputs`, uses `d->weights` as scratch, and adds to the rest of `d`. */
static void attend_backward(const lf_attention *a, const lf_attention *d) {
    for (ptrdiff_t t = 0; t < a->targets; t++) {
        scores_backward(a, d, t);
        if (a->score) additive_backward(a, d, t);
    }
    add_product(d->values, a->weights, 1, d->outputs, a->sources, a->targets, a->value_width);
    if (a->score) return;
    add_product(d->queries, d->weights, 0, a->keys, a->targets, a->sources, a->key_width);
    add_product(d->keys, d->weights, 1, a->queries, a->sources, a->targets, a->key_width);
}

INLINE void write_key_gradient(real *to, const real *dy, real weight, const real *query, real slope,
                               ptrdiff_t k, const int count, ptrdiff_t lanes) {
    EACH_OF_BLOCK(v, at, k, count) {
        const vec as_value = v_load_first(dy + at, lanes) * weight;
        v_store_first(to + at, v_fma(v_load_first(query + at, lanes), v_splat(slope), as_value), lanes);
    }
}

/* For one target whose keys are the values too. It writes their gradient, and does not add to it. */
static void attend_pool_backward(const lf_attention *a, const lf_attention *d) {
    const real *weights = row_of(a->weights, 0), *slopes = row_of(d->weights, 0);
    const real *dy = row_of(d->outputs, 0), *query = row_of(a->queries, 0);
    const ptrdiff_t width = a->key_width;
    scores_backward(a, d, 0);
    add_product(d->queries, d->weights, 0, a->keys, 1, a->sources, width);
    for (ptrdiff_t s = 0; s < a->sources; s++) {
        real *to = row_of(d->keys, s);
        const real weight = weights[s], slope = slopes[s];
        COVERING_ROW(width, write_key_gradient, to, dy, weight, query, slope);
    }
}

#endif
