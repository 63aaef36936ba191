/* Losses with their gradients, in one pass. Each kernel returns the weighted sum over its range.
 * Whatever has a weight of zero adds nothing and gets a zero gradient, even if it is NaN. */
#ifndef LF_LOSSES_H
#define LF_LOSSES_H

#include "functions.h"
#include "kernels.h"
#include "simd.h"

INLINE vec weights_at(const lf_loss *loss, ptrdiff_t at, ptrdiff_t count) {
    if (loss->weights) return v_load_first((const real *)loss->weights + at, count);
    return v_keep(v_first_lanes(smaller(count, LANES)), v_splat(loss->uniform_weight));
}

INLINE vec pointwise_loss_of(const int kind, vec y, vec target, vec setting, vec *slope) {
    vec error = y - target, one = v_splat(1);
    switch (kind) {
    case LF_SQUARED:
        *slope = 2 * error;
        return error * error;
    case LF_ABSOLUTE:
        *slope = v_keep(error > 0, one) - v_keep(error < 0, one);
        return v_abs(error);
    case LF_HUBER:
        *slope = v_at_most(v_at_least(error, -setting), setting);
        return *slope * (error - *slope * (real)0.5);
    case LF_QUANTILE:
        *slope = v_keep(error > 0, 1 - setting) - v_keep(error < 0, setting);
        return *slope * error;
    default: { /* LF_LOGISTIC */
        /* The target meets the sigmoid's nearer end first, so that a small error keeps its digits. */
        vec odds = v_exp(-v_abs(y)), miss = v_keep(y > 0, one) - target;
        *slope = miss + v_select(y > 0, -odds, odds) / (1 + odds);
        return y * miss + v_log1p(odds);
    }
    }
}

INLINE double sum_pointwise(const int kind, const lf_loss loss, ptrdiff_t first, ptrdiff_t last) {
    vec sum = v_zero();
    for (ptrdiff_t k = first; k < last; k += LANES) {
        ptrdiff_t count = last - k;
        vec weight = weights_at(&loss, k, count), setting = v_splat(loss.setting), slope;
        if (kind == LF_QUANTILE && loss.settings)
            setting = v_load_first((const real *)loss.settings + k, count);
        vec value = pointwise_loss_of(kind, v_load_first((const real *)loss.outputs + k, count),
                                      v_load_first((const real *)loss.targets + k, count), setting,
                                      &slope);
        sum += v_keep(weight > 0, weight * value);
        v_store_first((real *)loss.gradient + k, v_keep(weight > 0, weight * slope), count);
    }
    return v_total(sum)[0];
}

/* The range counts elements. */
static double pointwise_loss(const lf_loss *loss, ptrdiff_t first, ptrdiff_t last) {
    switch (loss->kind) {
    case LF_SQUARED: return sum_pointwise(LF_SQUARED, *loss, first, last);
    case LF_ABSOLUTE: return sum_pointwise(LF_ABSOLUTE, *loss, first, last);
    case LF_HUBER: return sum_pointwise(LF_HUBER, *loss, first, last);
    case LF_QUANTILE: return sum_pointwise(LF_QUANTILE, *loss, first, last);
    default: return sum_pointwise(LF_LOGISTIC, *loss, first, last);
    }
}

/* For a group of rows, a lane each: the largest logit, and the sum of exp(logit − largest). */
typedef struct {
    vec largest, total;
} softmax_sums;

/* Writes weight · softmax for rows narrower than a vector, turned so that a lane is a row. */
INLINE softmax_sums narrow_softmax(real *out, const real *logits, ptrdiff_t rows, ptrdiff_t classes,
                                   vec weight) {
    vec columns[LANES];
    softmax_sums sums = {v_splat(-INFINITY), v_zero()};
    for (ptrdiff_t k = 0; k < classes; k++) {
        vec column = v_zero();
        UNROLLED for (int r = 0; r < LANES; r++)
            column[r] = logits[smaller(r, rows - 1) * classes + k];
        sums.largest = v_at_least(columns[k] = column, sums.largest);
    }
    for (ptrdiff_t k = 0; k < classes; k++)
        sums.total += columns[k] = v_exp(columns[k] - sums.largest);
    vec scale = weight / sums.total;
    for (ptrdiff_t k = 0; k < classes; k++) {
        vec column = v_keep(weight > 0, columns[k] * scale);
        UNROLLED for (int r = 0; r < LANES; r++)
            if (r < rows) out[r * classes + k] = column[r];
    }
    return sums;
}

/* The rows below are at least a vector wide, so the last vector overlaps in place of a tail. */
INLINE real largest_of(const real *row, ptrdiff_t width) {
    vec even = v_load(row + width - LANES), odd = v_load(row);
    for (ptrdiff_t k = LANES; k + LANES < width; k += 2 * LANES) {
        even = v_at_least(v_load(row + k), even);
        odd = v_at_least(v_load(row + smaller(k + LANES, width - LANES)), odd);
    }
    even = v_at_least(even, odd);
    real largest = even[0];
    UNROLLED for (int lane = 1; lane < LANES; lane++)
        largest = even[lane] > largest ? even[lane] : largest;
    return largest;
}

INLINE real sum_exponentials(real *out, const real *row, ptrdiff_t width, real shift) {
    /* Sums of sums keep the rounding small over a large vocabulary. */
    const ptrdiff_t run = 64 * LANES, whole = (width - 1) / LANES * LANES;
    vec last = v_exp(v_load(row + width - LANES) - shift);
    vec total = v_keep(~v_first_lanes(whole + LANES - width), last);
    v_store(out + width - LANES, last);
    for (ptrdiff_t start = 0; start < whole; start += run) {
        vec sum = v_zero();
        for (ptrdiff_t k = start; k < smaller(start + run, whole); k += LANES) {
            vec power = v_exp(v_load(row + k) - shift);
            v_store(out + k, power);
            sum += power;
        }
        total += sum;
    }
    return v_total(total)[0];
}

INLINE void scale_row(real *row, ptrdiff_t width, real scale) {
    vec last = v_load(row + width - LANES);
    for (ptrdiff_t k = 0; k + LANES < width; k += LANES) v_store(row + k, v_load(row + k) * scale);
    v_store(row + width - LANES, last * scale);
}

/* Each pass goes over all the rows, so that one row's latencies hide behind the next. */
INLINE softmax_sums wide_softmax(real *out, const real *logits, ptrdiff_t rows, ptrdiff_t classes,
                                 vec weight) {
    real largest[LANES] = {0}, total[LANES] = {0};
    for (ptrdiff_t r = 0; r < rows; r++)
        if (weight[r] > 0) largest[r] = largest_of(logits + r * classes, classes);
    for (ptrdiff_t r = 0; r < rows; r++) {
        ptrdiff_t at = r * classes;
        if (weight[r] > 0) total[r] = sum_exponentials(out + at, logits + at, classes, largest[r]);
    }
    for (ptrdiff_t r = 0; r < rows; r++) {
        if (weight[r] > 0) scale_row(out + r * classes, classes, weight[r] / total[r]);
        else memset(out + r * classes, 0, classes * sizeof(real));
    }
    return (softmax_sums){v_load(largest), v_load(total)};
}

INLINE softmax_sums softmax_of(real *out, const real *logits, ptrdiff_t rows, ptrdiff_t classes,
                               vec weight) {
    return classes < LANES ? narrow_softmax(out, logits, rows, classes, weight)
                           : wide_softmax(out, logits, rows, classes, weight);
}

/* How many rows to take at once: their logits and gradients should stay in L1 between the passes. */
INLINE ptrdiff_t softmax_group(ptrdiff_t classes) {
    return classes * sizeof(real) * LANES > 16384 ? 1 : LANES;
}

INLINE vec log_total_of(softmax_sums sums) { return v_log1p(v_at_least(sums.total - 1, v_zero())); }

/* The range counts rows. Without targets, the gradient is the weighted softmax itself. A label out
 * of range makes the sum NaN. */
static double cross_entropy(const lf_loss *loss, ptrdiff_t first, ptrdiff_t last) {
    const ptrdiff_t classes = loss->classes, *labels = (const ptrdiff_t *)loss->targets;
    const ptrdiff_t group = softmax_group(classes);
    vec sum = v_zero();
    for (ptrdiff_t row = first; row < last; row += group) {
        ptrdiff_t rows = smaller(group, last - row);
        const real *logits = (const real *)loss->outputs + row * classes;
        real *out = (real *)loss->gradient + row * classes, chosen[LANES] = {0};
        vec weight = weights_at(loss, row, rows);
        softmax_sums sums = softmax_of(out, logits, rows, classes, weight);
        for (ptrdiff_t r = 0; labels && r < rows; r++) {
            size_t label = labels[row + r];
            chosen[r] = NAN;
            if (label >= (size_t)classes || !(weight[r] > 0)) continue;
            chosen[r] = logits[r * classes + label];
            out[r * classes + label] -= weight[r];
        }
        vec value = sums.largest - v_load(chosen) + log_total_of(sums);
        sum += v_keep(weight > 0, weight * value);
    }
    return v_total(sum)[0];
}

#endif
