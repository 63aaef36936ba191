/* A linear-chain CRF on one sequence. Paths are summed as rescaled probabilities, so a step is one
 * product with the exponentials of the transitions. Where that could underflow, it takes logarithms. */
#ifndef LF_CRF_H
#define LF_CRF_H

#include "attention.h"
#include "losses.h"
#include "reductions.h"

/* A smaller sum may have lost terms to underflow, so it is redone in logarithms. */
#define LEAST_SUM BY_DTYPE(1e-28f, 1e-170)
/* The transitions' marginals are summed over this many steps at a time, and then in doubles. */
#define PAIRED_STEPS 128
/* After this many steps, the marginals get their exact total back, so that rounding cannot add up. */
#define RESCALED_STEPS 64

#define EACH_VECTOR_OF_TAGS(j) for (ptrdiff_t j = 0; j < c->width; j += LANES)

INLINE int v_any(ivec mask) { return v_total(v_keep(mask, v_splat(1)))[0] != 0; }

/* log Σ exp(a + b) */
static real log_sum(const real *a, const real *b, ptrdiff_t count) {
    double top = -INFINITY, total = 0;
    for (ptrdiff_t i = 0; i < count; i++) top = a[i] + b[i] > top ? a[i] + b[i] : top;
    for (ptrdiff_t i = 0; i < count; i++) total += exp(a[i] + b[i] - top);
    return top == -INFINITY ? top : top + log(total);
}

/* Takes the largest of a step's logarithms off them all, and returns it. Their exponentials become
 * the step's shares. */
INLINE real relative_exponentials(const lf_crf *c, ptrdiff_t t) {
    real *logs = row_of(c->logs, t), *shares = row_of(c->shares, t);
    const real top = largest_of(logs, c->width);
    EACH_VECTOR_OF_TAGS(j) {
        const vec relative = v_load(logs + j) - top;
        v_store(logs + j, relative);
        v_store(shares + j, v_exp(relative));
    }
    return top;
}

/* out = row · matrix */
INLINE void times_square(const lf_crf *c, real *out, real *row, lf_rows matrix) {
    multiply(&(lf_product){
        .rows = 1, .depth = c->tags, .strips = c->width / LANES, .left = {(char *)row, 0},
        .left_depth_stride = sizeof(real), .right = {matrix.data, matrix.stride, VECTOR_BYTES},
        .out = {(char *)out, 0}});
}

INLINE real total_of(const lf_crf *c, const real *row) {
    vec total = v_zero();
    EACH_VECTOR_OF_TAGS(j) total += v_load(row + j);
    return v_total(total)[0];
}

/* In proportion to `row`, with the sequence's weight as their total. */
INLINE void set_marginals(const lf_crf *c, ptrdiff_t t, const real *row) {
    /* A tiny weight can have flushed them all to zero. */
    const real total = total_of(c, row), factor = total ? c->weight / total : 0;
    EACH_VECTOR_OF_TAGS(j) v_store(row_of(c->marginals, t) + j, v_load(row + j) * factor);
}

/* Copies the scores to `logs`, with the weights of the first tag and of the last. */
static void crf_start(const lf_crf *c) {
    const ptrdiff_t whole = c->width - LANES, rest = c->tags - whole;
    for (ptrdiff_t t = 0; t < c->steps; t++) {
        for (ptrdiff_t j = 0; j < whole; j += LANES)
            store_at(c->logs, t, j, LANES, load_at(c->scores, t, j, LANES));
        const vec last = load_at(c->scores, t, whole, rest);
        store_at(c->logs, t, whole, LANES, v_select(v_first_lanes(rest), last, v_splat(-INFINITY)));
    }
    add_row(row_of(c->logs, 0), row_of(c->ends, 0), c->width);
    add_row(row_of(c->logs, c->steps - 1), row_of(c->ends, 1), c->width);
}

/* Clamped, since another thread could change the tags after they were checked. */
INLINE ptrdiff_t true_tag(const lf_crf *c, ptrdiff_t t) {
    return c->path[t] < 0 ? 0 : smaller(c->path[t], c->tags - 1);
}

/* Adds log(scale · sum) to a step's logarithms, except where the sum is too small. */
static void add_logs_of_sums(const lf_crf *c, ptrdiff_t t, real scale) {
    real *logs = row_of(c->logs, t);
    EACH_VECTOR_OF_TAGS(j) {
        const vec sum = v_load(row_of(c->sums, t) + j);
        v_store(logs + j, v_load(logs + j) + v_keep(~(sum < LEAST_SUM), v_log(sum * scale)));
    }
}

/* A step that has a sum too small, from the logarithms of the shares before it. Leaves those of its
 * own shares, and returns the logarithm of what it has divided them by. */
static real step_in_logarithms(const lf_crf *c, ptrdiff_t t) {
    add_logs_of_sums(c, t, 1);
    for (ptrdiff_t j = 0; j < c->tags; j++)
        if (row_of(c->sums, t)[j] < LEAST_SUM)
            row_of(c->logs, t)[j] +=
                log_sum(row_of(c->logs, t - 1), row_of(c->into, j), c->tags) - c->highest;
    return relative_exponentials(c, t);
}

/* Fills the shares, which are in proportion to all the paths that end in each tag. Returns log Z. */
static double crf_forward(const lf_crf *c) {
    double log_z = (c->steps - 1) * c->highest, divisors = 1;
    for (ptrdiff_t t = 0; t < c->steps; t++) {
        if (lf_should_stop(c->watch, t)) return 0;
        log_z += relative_exponentials(c, t);
    }
    /* What the last step's sums were multiplied by, or 0 if it has its shares' logarithms. */
    real scale = 0;
    for (ptrdiff_t t = 1; t < c->steps; t++) {
        if (lf_should_stop(c->watch, t)) return 0;
        real *shares = row_of(c->shares, t), *sums = row_of(c->sums, t);
        /* Scaling by the step before keeps the division from waiting for the product. */
        const real total = total_of(c, row_of(c->shares, t - 1)), inverse = 1 / total;
        times_square(c, sums, row_of(c->shares, t - 1), c->factors_out_of);
        ivec is_too_small = {0};
        EACH_VECTOR_OF_TAGS(j) {
            is_too_small |= v_load(sums + j) < LEAST_SUM;
            v_store(shares + j, v_load(sums + j) * inverse * v_load(shares + j));
        }
        if (v_any(is_too_small)) {
            if (scale) add_logs_of_sums(c, t - 1, scale);
            log_z += step_in_logarithms(c, t);
            scale = 0;
        } else {
            scale = inverse;
            divisors *= total;
            if (divisors < 1e-100 || divisors > 1e100) log_z += log(divisors), divisors = 1;
        }
    }
    return log_z + log(divisors * total_of(c, row_of(c->shares, c->steps - 1)));
}

/* Hands the marginal of tag j at step t back to the step before, in logarithms. */
static void crf_rare_pairs(const lf_crf *c, ptrdiff_t t, ptrdiff_t j) {
    const real *logs = row_of(c->logs, t - 1), *into = row_of(c->into, j);
    const real before = log_sum(logs, into, c->tags), marginal = row_of(c->marginals, t)[j];
    for (ptrdiff_t i = 0; i < c->tags; i++) {
        real pair = marginal * exp(logs[i] + into[i] - before);
        row_of(c->marginals, t - 1)[i] += pair;
        if (c->gradient) c->gradient[j * c->width + i] += pair;
    }
}

INLINE lf_rows rows_from(lf_rows rows, ptrdiff_t first) {
    return (lf_rows){(char *)row_of(rows, first), rows.stride};
}

static void crf_backward(const lf_crf *c) {
    const ptrdiff_t last = c->steps - 1;
    set_marginals(c, last, row_of(c->shares, last));
    for (ptrdiff_t t = last; t > 0; t--) {
        if (lf_should_stop(c->watch, last - t)) return;
        if (t % RESCALED_STEPS == 0) set_marginals(c, t, row_of(c->marginals, t));
        /* Each sum gives way to its marginal over it, which is zero where the sum is too small. */
        real *scales = row_of(c->sums, t), *earlier = row_of(c->marginals, t - 1);
        const real *marginals = row_of(c->marginals, t), *shares = row_of(c->shares, t - 1);
        ivec is_too_small = {0};
        EACH_VECTOR_OF_TAGS(j) {
            const vec sum = v_load(scales + j);
            is_too_small |= sum < LEAST_SUM;
            v_store(scales + j, v_load(marginals + j) * v_keep(~(sum < LEAST_SUM), 1 / sum));
        }
        times_square(c, earlier, scales, c->factors_into);
        EACH_VECTOR_OF_TAGS(i) v_store(earlier + i, v_load(earlier + i) * v_load(shares + i));
        if (!v_any(is_too_small)) continue;
        for (ptrdiff_t j = 0; j < c->tags; j++)
            if (scales[j] == 0 && marginals[j] != 0) crf_rare_pairs(c, t, j);
    }
}

/* Returns log Z. */
static double crf_marginals(const lf_crf *c) {
    crf_start(c);
    const double log_z = crf_forward(c);
    crf_backward(c);
    return log_z;
}

INLINE void add_to_gradient(const lf_crf *c, ptrdiff_t row, ptrdiff_t j, vec value) {
    totals sum;
    memcpy(&sum, c->gradient + row * c->width + j, sizeof sum);
    sum += __builtin_convertvector(value, totals);
    memcpy(c->gradient + row * c->width + j, &sum, sizeof sum);
}

/* The marginals of the transitions into `count` steps from `first` on, but for the rare ones. */
static void add_pairs(const lf_crf *c, ptrdiff_t first, ptrdiff_t count) {
    memset(c->pairs.data, 0, c->tags * c->pairs.stride);
    add_product(c->pairs, rows_from(c->sums, first), 1, rows_from(c->shares, first - 1), c->tags,
                count, c->width);
    for (ptrdiff_t j = 0; j < c->tags; j++)
        EACH_VECTOR_OF_TAGS(i)
            add_to_gradient(c, j, i,
                            load_at(c->pairs, j, i, LANES) * load_at(c->factors_into, j, i, LANES));
}

/* The weighted loss of the true path. The marginals become the gradient of the scores. */
static double crf_loss(const lf_crf *c) {
    double score = 0;
    crf_start(c);
    for (ptrdiff_t t = 0; t < c->steps; t++) {
        score += row_of(c->logs, t)[true_tag(c, t)];
        if (t == 0) continue;
        score += row_of(c->into, true_tag(c, t))[true_tag(c, t - 1)];
        c->gradient[true_tag(c, t) * c->width + true_tag(c, t - 1)] -= c->weight;
    }
    const double loss = crf_forward(c) - score;
    crf_backward(c);
    for (ptrdiff_t t = 1; t < c->steps && !lf_should_stop(c->watch, t - 1); t += PAIRED_STEPS)
        add_pairs(c, t, smaller(PAIRED_STEPS, c->steps - t));
    for (ptrdiff_t t = 0; t < c->steps; t++) row_of(c->marginals, t)[true_tag(c, t)] -= c->weight;
    EACH_VECTOR_OF_TAGS(j) {
        add_to_gradient(c, c->tags, j, load_at(c->marginals, 0, j, LANES));
        add_to_gradient(c, c->tags + 1, j, load_at(c->marginals, c->steps - 1, j, LANES));
    }
    /* Rounding can take the loss of a certain path below zero. */
    return loss < 0 ? 0 : c->weight * loss;
}

INLINE void add_best_ways_in(const lf_crf *c, ptrdiff_t t, real top, ptrdiff_t k, const int count,
                             ptrdiff_t lanes) {
    const real *earlier = row_of(c->logs, t - 1);
    vec best[ROW_BLOCK];
    EACH_OF_BLOCK(v, at, k, count) best[v] = v_splat(-INFINITY);
    for (ptrdiff_t i = 0; i < c->tags; i++)
        EACH_OF_BLOCK(v, at, k, count)
            best[v] = v_at_least(best[v], load_at(c->out_of, i, at, lanes) + earlier[i]);
    EACH_OF_BLOCK(v, at, k, count)
        store_at(c->logs, t, at, lanes, load_at(c->logs, t, at, lanes) + (best[v] - top));
}

/* Viterbi's algorithm. Returns the path's score, which is NaN if any score is. */
static double crf_best_path(const lf_crf *c) {
    double score = 0;
    crf_start(c);
    for (ptrdiff_t t = 1; t < c->steps; t++) {
        if (lf_should_stop(c->watch, t - 1)) return 0;
        /* Scores are relative to the best one before, so a long sequence loses no digits. */
        const real largest = largest_of(row_of(c->logs, t - 1), c->width);
        const real top = isfinite(largest) ? largest : 0;
        ALONG_ROW(c->width, add_best_ways_in, c, t, top);
        score += top;
    }
    int has_nan = 0;
    for (ptrdiff_t t = c->steps - 1, following = -1; t >= 0; t--) {
        ptrdiff_t best = 0;
        real top = -INFINITY;
        for (ptrdiff_t j = 0; j < c->tags; j++) {
            const real own = row_of(c->logs, t)[j] + (following < 0 ? 0 : row_of(c->into, following)[j]);
            has_nan |= own != own;
            best = own > top ? j : best;
            top = own > top ? own : top;
        }
        if (following < 0) score += top;
        c->path[t] = following = best;
    }
    return has_nan ? NAN : score;
}

#endif
